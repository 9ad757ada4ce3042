"""The two clients. Neither imports torch or Ray."""

from collections.abc import AsyncGenerator, Generator
from types import ModuleType
from typing import Any, Self, Unpack

import grpc

from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1.inference_pb2_grpc import InferenceStub
from triptych.services.client.errors import typed_errors
from triptych.services.client.requests import Options, Prompt, build_request
from triptych.services.keys import API_KEY, bearer_metadata, client_key
from triptych.services.settings import GRPC_PORT, LOOPBACK

LOCAL_GATEWAY = f"{LOOPBACK}:{GRPC_PORT}"
TLS_SCHEME = "grpcs://"


def open_channel(address: str, flavour: ModuleType = grpc, ca: bytes | None = None) -> Any:
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    if not address.startswith(TLS_SCHEME):
        return flavour.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(ca)
    return flavour.secure_channel(address.removeprefix(TLS_SCHEME), credentials, options)


class _Connection:
    _flavour: ModuleType

    def __init__(
        self, address: str = LOCAL_GATEWAY, api_key: str | None = None, ca: bytes | None = None
    ) -> None:
        """`address` is HOST:PORT, with grpcs:// first for TLS; `ca` is then a private CA, in PEM.
        The key defaults to TRIPTYCH_API_KEY."""
        self._channel = open_channel(address, self._flavour, ca)
        self._stub: Any = InferenceStub(self._channel)
        self._metadata = bearer_metadata(api_key or client_key(API_KEY))


class Client(_Connection):
    """Safe to share between threads. A `timeout` is in seconds, and covers the whole answer."""

    _flavour = grpc

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        request = build_request(prompt, options)
        with typed_errors():
            reply: api.GenerateResponse = self._stub.Generate(request, timeout, self._metadata)
        return reply

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[api.GenerateResponse, None, None]:
        """Closing the generator stops the request."""
        call = self._stub.GenerateStream(build_request(prompt, options), timeout, self._metadata)
        try:
            with typed_errors():
                yield from call
        finally:
            call.cancel()

    def model_info(self, *, timeout: float | None = None) -> api.ModelInfo:
        with typed_errors():
            info: api.ModelInfo = self._stub.GetModelInfo(
                api.GetModelInfoRequest(), timeout, self._metadata
            )
        return info

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """As Client. Make it on the event loop that uses it."""

    _flavour = grpc.aio

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        request = build_request(prompt, options)
        with typed_errors():
            reply: api.GenerateResponse = await self._stub.Generate(
                request, timeout=timeout, metadata=self._metadata
            )
        return reply

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[api.GenerateResponse, None]:
        request = build_request(prompt, options)
        call = self._stub.GenerateStream(request, timeout=timeout, metadata=self._metadata)
        try:
            with typed_errors():
                async for piece in call:
                    yield piece
        finally:
            call.cancel()

    async def model_info(self, *, timeout: float | None = None) -> api.ModelInfo:
        with typed_errors():
            info: api.ModelInfo = await self._stub.GetModelInfo(
                api.GetModelInfoRequest(), timeout=timeout, metadata=self._metadata
            )
        return info

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
