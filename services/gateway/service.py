"""Puts the gateway on its gRPC and HTTP ports."""

import asyncio
import contextlib
from collections.abc import Iterator

import grpc
import uvicorn

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.grpc_api import AdminApi, InferenceApi
from triptych.services.gateway.http_api import build_app
from triptych.services.hosting import listen
from triptych.services.replica import Replica
from triptych.services.settings import Settings

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the launcher."""
        yield


class GatewayService:
    def __init__(self, settings: Settings, gateway: Gateway, replica: Replica) -> None:
        self.gateway, self._replica = gateway, replica
        self._socket = listen(settings.host, settings.http_port)
        self.http_port: int = self._socket.getsockname()[1]
        config = uvicorn.Config(
            build_app(self.gateway),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # Longer than clients' pools keep a connection, to avoid races.
            timeout_graceful_shutdown=1,
        )
        self._http = _HttpServer(config)

    async def start(self, server: grpc.aio.Server) -> list[str]:
        inference_pb2_grpc.add_InferenceServicer_to_server(InferenceApi(self.gateway), server)
        admin_pb2_grpc.add_AdminServicer_to_server(AdminApi(self.gateway), server)
        self._serving = asyncio.create_task(self._http.serve([self._socket]))
        watchers = (self.gateway.peers.follow_directory(), self._report_health())
        self._watchers = [asyncio.create_task(watcher) for watcher in watchers]
        return [INFERENCE, ADMIN]

    async def _report_health(self) -> None:
        """gRPC's health service says what /health/ready says."""
        while True:
            await self._replica.set_serving(self.gateway.ready(), "", INFERENCE)
            await self.gateway.peers.changed()

    def gauges(self) -> dict[str, float]:
        gateway = self.gateway
        return {"requests_running": gateway.requests, "units_pending": len(gateway.encodings)}

    def busy(self) -> bool:
        return self.gateway.requests > 0

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._http.should_exit = True
        await self._serving
        await self.gateway.close()
