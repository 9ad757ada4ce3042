"""The blocking and the asyncio client. Neither imports torch or Ray."""

import time
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from types import ModuleType
from typing import Any, Self, Unpack, cast

import grpc
import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1.inference_pb2_grpc import InferenceStub
from triptych.services.client import requests
from triptych.services.client.errors import typed_errors
from triptych.services.client.handles import HandleFallback, read_handles
from triptych.services.client.options import (
    EmbedOptions,
    EncodeOptions,
    Options,
    RerankOptions,
    SpeechOptions,
)
from triptych.services.client.requests import Content, FileSource, Handle, Prompt, generate_request
from triptych.services.config.settings import GRPC_PORT, LOOPBACK
from triptych.services.runtime.keys import API_KEY, bearer_metadata, client_key

LOCAL_GATEWAY = f"{LOOPBACK}:{GRPC_PORT}"
TLS_SCHEME = "grpcs://"


def open_channel(address: str, module: ModuleType = grpc, ca: bytes | None = None) -> Any:
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    if not address.startswith(TLS_SCHEME):
        return module.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(ca)
    return module.secure_channel(address.removeprefix(TLS_SCHEME), credentials, options)


def _rows(response: api.EmbedResponse) -> NDArray[np.float32]:
    return np.array([embedding.values for embedding in response.embeddings], np.float32)


class _Connection:
    _grpc: ModuleType

    def __init__(
        self, address: str = LOCAL_GATEWAY, api_key: str | None = None, ca: bytes | None = None
    ) -> None:
        """`address` is HOST:PORT, with grpcs:// first for TLS; `ca` is then a private CA, in PEM.
        The key defaults to TRIPTYCH_API_KEY."""
        self._channel = open_channel(address, self._grpc, ca)
        self._stub: Any = InferenceStub(self._channel)
        self._metadata = bearer_metadata(api_key or client_key(API_KEY))

    def _call_args(self, timeout: float | None) -> Callable[[], dict[str, Any]]:
        """A call's keyword arguments, with what is left of the time at each attempt."""
        end = None if timeout is None else time.monotonic() + timeout
        return lambda: {"timeout": end and end - time.monotonic(), "metadata": self._metadata}


class Client(_Connection):
    """A blocking client of a gateway, which is safe to share between threads.

    A `timeout` is in seconds, and covers the whole answer.
    """

    _grpc = grpc

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        fallback, args = HandleFallback(generate_request(prompt, options)), self._call_args(timeout)
        while True:
            with fallback.recovering():
                return cast(api.GenerateResponse, self._stub.Generate(fallback.request, **args()))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[api.GenerateResponse, None, None]:
        """Yields the answer in pieces. Closing the generator stops the request."""
        fallback, args = HandleFallback(generate_request(prompt, options)), self._call_args(timeout)
        while not fallback.begun:
            call = self._stub.GenerateStream(fallback.request, **args())
            try:
                with fallback.recovering():
                    for piece in call:
                        fallback.begun = True
                        yield piece
                    return
            finally:
                call.cancel()

    def encode(
        self,
        files: Sequence[Content],
        *,
        embeddings: bool = False,
        timeout: float | None = None,
        **options: Unpack[EncodeOptions],
    ) -> list[Handle]:
        """Encodes files ahead of their use. Here a string is a file's name or URL."""
        request = requests.encode_request(files, embeddings, options)
        return read_handles(request, self._call("Encode", request, timeout))

    def transcribe(
        self, audio: FileSource, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> api.Transcript:
        request = requests.transcribe_request(audio, options)
        return cast(api.Transcript, self._call("Transcribe", request, timeout))

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> NDArray[np.float32]:
        """Returns a matrix with one embedding row for each text."""
        return _rows(self._call("Embed", requests.embed_request(texts, truncate, options), timeout))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        """Returns the documents' indices and scores, best first."""
        request = requests.rerank_request(query, documents, options)
        return cast(api.RerankResponse, self._call("Rerank", request, timeout))

    def model_info(self, *, timeout: float | None = None) -> api.ModelInfo:
        return cast(api.ModelInfo, self._call("GetModelInfo", api.GetModelInfoRequest(), timeout))

    def _call(self, method: str, request: object, timeout: float | None) -> Any:
        with typed_errors():
            return getattr(self._stub, method)(request, **self._call_args(timeout)())

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """An asyncio client with the methods of `Client`. Make it on the event loop that uses it."""

    _grpc = grpc.aio

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        fallback, args = HandleFallback(generate_request(prompt, options)), self._call_args(timeout)
        while True:
            with fallback.recovering():
                response = await self._stub.Generate(fallback.request, **args())
                return cast(api.GenerateResponse, response)

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[api.GenerateResponse, None]:
        fallback, args = HandleFallback(generate_request(prompt, options)), self._call_args(timeout)
        while not fallback.begun:
            call = self._stub.GenerateStream(fallback.request, **args())
            try:
                with fallback.recovering():
                    async for piece in call:
                        fallback.begun = True
                        yield piece
                    return
            finally:
                call.cancel()

    async def encode(
        self,
        files: Sequence[Content],
        *,
        embeddings: bool = False,
        timeout: float | None = None,
        **options: Unpack[EncodeOptions],
    ) -> list[Handle]:
        request = requests.encode_request(files, embeddings, options)
        return read_handles(request, await self._call("Encode", request, timeout))

    async def transcribe(
        self, audio: FileSource, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> api.Transcript:
        request = requests.transcribe_request(audio, options)
        return cast(api.Transcript, await self._call("Transcribe", request, timeout))

    async def embed(
        self,
        texts: str | Sequence[str],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> NDArray[np.float32]:
        """Returns a matrix with one embedding row for each text."""
        request = requests.embed_request(texts, truncate, options)
        return _rows(await self._call("Embed", request, timeout))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        """Returns the documents' indices and scores, best first."""
        request = requests.rerank_request(query, documents, options)
        return cast(api.RerankResponse, await self._call("Rerank", request, timeout))

    async def model_info(self, *, timeout: float | None = None) -> api.ModelInfo:
        info = await self._call("GetModelInfo", api.GetModelInfoRequest(), timeout)
        return cast(api.ModelInfo, info)

    async def _call(self, method: str, request: object, timeout: float | None) -> Any:
        with typed_errors():
            return await getattr(self._stub, method)(request, **self._call_args(timeout)())

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
