"""One replica: a role's services behind one gRPC server. Launchers only host this."""

import asyncio
import os
import secrets
import socket
import time

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from triptych.connectors.ec import EcConnector, EcError, open_connector
from triptych.protos.internal import replica_pb2, replica_pb2_grpc
from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.runners.errors import SetupError
from triptych.runners.kernels.library import chosen_variant
from triptych.services.hosting import Context, Service, listen, new_server
from triptych.services.machine import usable_cores
from triptych.services.settings import Settings, join_address
from triptych.services.topology import Directory, Pool, Role, State


class Replica(replica_pb2_grpc.ReplicaServicer):
    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        directory: Directory,
        cluster: tuple[Pool, ...] = (),
    ) -> None:
        """`cluster` tells a gateway how many replicas of each pool make it ready."""
        self._settings, self.pool, self._directory = settings, pool, directory
        self._cluster = cluster
        self._status = ReplicaStatus(
            id=f"{pool.name}-{secrets.token_hex(3)}",
            pool=pool.name,
            role=pool.role,
            state=State.STARTING,
            device="cpu",
            node=socket.gethostname(),
            pid=os.getpid(),
        )
        self.services: list[Service] = []

    async def start(self, host: str, port: int = 0, advertise: str | None = None) -> None:
        """Returns once the replica is warm and serving. Raises SetupError."""
        listen(host, port).close()  # gRPC's own error does not name the cause.
        self._server = new_server()
        port = self._server.add_insecure_port(join_address(host, port))
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        self._status.address = advertise or join_address(host, port)
        try:
            self._ec = open_connector(self._settings.ec_url, lambda: self._directory.stores)
        except EcError as error:
            raise SetupError(str(error)) from None
        self.services = await asyncio.to_thread(self._build, self._ec)

        self._health = health.aio.HealthServicer()
        names = [name for service in self.services for name in await service.start(self._server)]
        await self.set_serving(True, *names)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        replica_pb2_grpc.add_ReplicaServicer_to_server(self, self._server)
        names += [health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        await self._server.start()
        self._status.state = State.READY

    def _build(self, ec: EcConnector) -> list[Service]:
        """Imports are by role, so that a gateway or store never pays for torch."""
        settings, role, status = self._settings, self.pool.role, self._status
        if role is Role.STORE:
            from triptych.services.store.service import StoreService

            return [StoreService(settings.store_mb << 20)]

        from triptych.runners.models import open_model
        from triptych.services.identity import compatibility_id

        family = open_model(settings.model)
        status.compatibility_id = compatibility_id(family, settings.precision)
        if role is Role.GATEWAY:
            from triptych.services.gateway.gateway import Gateway
            from triptych.services.gateway.service import GatewayService

            gateway = Gateway(settings, family, ec, self._directory, self._cluster, self)
            return [GatewayService(settings, gateway, self)]

        from triptych.runners.kernels.choice import open_kernels
        from triptych.services.encoder.service import EncoderService
        from triptych.services.lm.service import LmService

        status.kernels = chosen_variant()
        threads = settings.threads or usable_cores()
        services: list[Service] = []
        if role is Role.ENCODER or self.pool.hosts_encoder:
            kernels = open_kernels(threads, settings.precision)
            services.append(EncoderService(family, kernels, ec, status.compatibility_id))
            status.parts.append("encoder")
        if role is not Role.ENCODER:
            kernels = open_kernels(threads, settings.precision)
            services.append(LmService(settings, family, kernels, ec, status))
            status.parts.append("lm")
        return services

    def status(self) -> ReplicaStatus:
        status = ReplicaStatus()
        status.CopyFrom(self._status)
        for service in self.services:
            status.gauges.update(service.gauges())
        return status

    @property
    def draining(self) -> bool:
        return self._status.state == State.DRAINING

    async def set_serving(self, serving: bool, *names: str) -> None:
        codes = health_pb2.HealthCheckResponse
        for name in names:
            await self._health.set(name, codes.SERVING if serving else codes.NOT_SERVING)

    async def Describe(self, request: replica_pb2.DescribeRequest, _: Context) -> ReplicaStatus:
        return self.status()

    async def stop(self, drain: bool = True) -> None:
        """Lets running requests finish, for up to drain_seconds."""
        if self._status.state != State.READY:
            return
        self._status.state = State.DRAINING
        await self._health.enter_graceful_shutdown()
        deadline = time.monotonic() + self._settings.drain_seconds * drain
        while any(service.busy() for service in self.services) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await self._server.stop(grace=1 if drain else None)
        for service in self.services:
            await service.close()
        await self._ec.close()
