"""Puts the gateway on its gRPC and HTTP ports."""

import asyncio
import contextlib
from collections.abc import Iterator

import grpc
import uvicorn

from triptych.protos.v1 import admin_pb2_grpc
from triptych.services.config.settings import Settings
from triptych.services.gateway.api import idle_connections
from triptych.services.gateway.api.grpc.reader import GrpcReader
from triptych.services.gateway.api.grpc.services import ADMIN, INFERENCE, AdminApi, InferenceApi
from triptych.services.gateway.api.http_app import build_app
from triptych.services.gateway.api.kserve.service import KserveApi
from triptych.services.gateway.gateway import LATE_ARRIVAL_SECONDS, Gateway
from triptych.services.runtime.load import Load
from triptych.services.runtime.measurements import Measurements
from triptych.services.runtime.server import listen
from triptych.services.runtime.service import Service


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no signal handlers, since signals belong to the launcher."""
        yield


class GatewayService(Service):
    """Serves a gateway's gRPC, KServe and HTTP APIs within a replica."""

    def __init__(self, settings: Settings, gateway: Gateway, shares_ports: bool) -> None:
        self.gateway, self._shares_ports = gateway, shares_ports
        reader = GrpcReader(settings.limits)
        self._apis = InferenceApi(gateway, reader), KserveApi(gateway, reader, settings.limits)
        self._address = settings.host, settings.http_port
        self._client_seconds = settings.limits.client_seconds
        config = uvicorn.Config(
            build_app(self.gateway, settings),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=idle_connections.KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
            ssl_certfile=settings.tls.cert if settings.tls else None,
            ssl_keyfile=settings.tls.key if settings.tls else None,
        )
        self._http = _HttpServer(config)

    async def start(self, server: grpc.aio.Server) -> list[str]:
        server.add_generic_rpc_handlers([api.handler() for api in self._apis])
        admin_pb2_grpc.add_AdminServicer_to_server(AdminApi(self.gateway), server)
        idle_connections.raise_file_limit()
        socket = listen(*self._address, shared=self._shares_ports)
        self.http_port: int = socket.getsockname()[1]
        self._serving = asyncio.create_task(self._http.serve([socket]))
        connections = self._http.server_state.connections
        self._closing_idle = asyncio.create_task(
            idle_connections.close_idle_connections(connections, self._client_seconds)
        )
        self.gateway.start()
        return [INFERENCE, ADMIN]

    def load(self) -> Load:
        return self.gateway.load()

    def measure(self, into: Measurements) -> None:
        slots = self.gateway.models.slots.items()
        into.requests = {key: slot.recent.records() for key, slot in slots if slot.settings.slo}

    def begin_drain(self) -> None:
        """Sends new connections and clients' next requests to any gateway that shares the port."""
        self.gateway.begin_drain()
        for server in getattr(self._http, "servers", ()):
            server.close()
        self._http.config.encoded_headers.append((b"connection", b"close"))
        loop = asyncio.get_running_loop()
        loop.call_later(LATE_ARRIVAL_SECONDS / 2, self._close_idle_connections)

    def _close_idle_connections(self) -> None:
        for connection in list(self._http.server_state.connections):
            connection.shutdown()

    def busy(self) -> bool:
        return self.gateway.busy()

    async def close(self) -> None:
        self._closing_idle.cancel()
        self._http.should_exit = True
        await self._serving
        await self.gateway.close()
