"""The blocking and the asyncio client."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from types import ModuleType
from typing import Any, Self, Unpack, cast

import grpc

from triptych.connectors.channels import ChannelConfig
from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1.inference_pb2_grpc import InferenceStub
from triptych.services.client import requests
from triptych.services.client.embeddings import PageEmbedding, read_matrix, read_pages
from triptych.services.client.failover import Attempts, Gateways
from triptych.services.client.handles import read_handles
from triptych.services.client.optional import Array
from triptych.services.client.options import (
    EmbedOptions,
    EncodeOptions,
    Options,
    RerankOptions,
    ScoreOptions,
    SpeechOptions,
)
from triptych.services.client.requests import (
    Content,
    EmbedInput,
    FileSource,
    Handle,
    Prompt,
    generate_request,
)
from triptych.services.runtime.keys import API_KEY, bearer_metadata, client_key

LOCAL_GATEWAY = "127.0.0.1:50051"  # The config's default, whose module would bring Pydantic.
TLS_SCHEME = "grpcs://"
SILENCE_SECONDS = 10.0
RESUME_SECONDS = 60.0


def open_channel(
    address: str,
    module: ModuleType = grpc,
    ca: bytes | None = None,
    silence_seconds: float = SILENCE_SECONDS,
) -> Any:
    options = ChannelConfig(silence_seconds=silence_seconds).options()
    if not address.startswith(TLS_SCHEME):
        return module.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(ca)
    return module.secure_channel(address.removeprefix(TLS_SCHEME), credentials, options)


class _Connection:
    _grpc: ModuleType

    def __init__(
        self,
        address: str | Sequence[str] = LOCAL_GATEWAY,
        api_key: str | None = None,
        ca: bytes | None = None,
        *,
        silence_seconds: float = SILENCE_SECONDS,
        resume_seconds: float = RESUME_SECONDS,
    ) -> None:
        """`address` is HOST:PORT, with grpcs:// first for TLS; `ca` is then a private CA, in PEM.
        The key defaults to TRIPTYCH_API_KEY.

        Given several addresses of one cluster, it uses the first until that is lost, and then the
        next. A gateway that answers no ping for `silence_seconds` is lost. A stream that has lost
        its gateway looks for another for `resume_seconds`.
        """
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses:
            raise ValueError("address must name at least one gateway")
        if not 1 <= silence_seconds <= 86_400:
            raise ValueError(f"silence_seconds must be from 1 to 86400, not {silence_seconds}")
        self._channels = [open_channel(each, self._grpc, ca, silence_seconds) for each in addresses]
        stubs = [InferenceStub(channel) for channel in self._channels]
        metadata = bearer_metadata(api_key or client_key(API_KEY))
        self._gateways = Gateways(stubs, metadata, resume_seconds)


class Client(_Connection):
    """A blocking client of a cluster's gateways, which is safe to share between threads.

    A `timeout` is in seconds, and covers the whole answer.
    """

    _grpc = grpc

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        request = generate_request(prompt, options)
        return cast(api.GenerateResponse, self._call("Generate", request, timeout))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[api.GenerateResponse, None, None]:
        """Yields the answer in pieces. Closing the generator stops the request."""
        request = generate_request(prompt, options)
        attempts = Attempts(self._gateways, "GenerateStream", request, timeout)
        while not attempts.complete:
            call = attempts.start()
            try:
                with attempts.recovering():
                    for piece in call:
                        yield attempts.receive(piece)
                    return
            finally:
                call.cancel()
            time.sleep(attempts.pause)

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
        inputs: Content | Iterable[EmbedInput],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Array:
        """Returns a matrix with a row for each input, or for each page of the only input.

        A string is always text. For a picture, pass a `Path`, bytes, a PIL image or `image(...)`.
        """
        request = requests.embed_request(inputs, truncate, options)
        return read_matrix(request, self._call("Embed", request, timeout))

    def embed_pages(
        self,
        inputs: Content | Iterable[EmbedInput],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[PageEmbedding]:
        """Like `embed`, and says which input and page each embedding is of."""
        request = requests.embed_request(inputs, truncate, options)
        return read_pages(self._call("Embed", request, timeout))

    def rerank(
        self,
        query: EmbedInput,
        documents: Content | Iterable[EmbedInput],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        """Returns the documents' indices and scores, best first."""
        request = requests.rerank_request(query, documents, options)
        return cast(api.RerankResponse, self._call("Rerank", request, timeout))

    def score(
        self,
        queries: Content | Iterable[EmbedInput],
        documents: Content | Iterable[EmbedInput],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> api.ScoreResponse:
        """Returns each document's score, with the only query or else with its own."""
        request = requests.score_request(queries, documents, options)
        return cast(api.ScoreResponse, self._call("Score", request, timeout))

    def model_info(self, *, model: str = "", timeout: float | None = None) -> api.ModelInfo:
        return cast(
            api.ModelInfo, self._call("GetModelInfo", api.GetModelInfoRequest(model=model), timeout)
        )

    def _call(self, method: str, request: object, timeout: float | None) -> Any:
        attempts = Attempts(self._gateways, method, request, timeout)
        while True:
            with attempts.recovering():
                return attempts.start()
            time.sleep(attempts.pause)

    def close(self) -> None:
        self._gateways.closed = True
        for channel in self._channels:
            channel.close()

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
        request = generate_request(prompt, options)
        return cast(api.GenerateResponse, await self._call("Generate", request, timeout))

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[api.GenerateResponse, None]:
        request = generate_request(prompt, options)
        attempts = Attempts(self._gateways, "GenerateStream", request, timeout)
        while not attempts.complete:
            call = attempts.start()
            try:
                with attempts.recovering():
                    async for piece in call:
                        yield attempts.receive(piece)
                    return
            finally:
                call.cancel()
            await asyncio.sleep(attempts.pause)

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
        inputs: Content | Iterable[EmbedInput],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Array:
        """Returns a matrix with a row for each input, or for each page of the only input.

        A string is always text. For a picture, pass a `Path`, bytes, a PIL image or `image(...)`.
        """
        request = requests.embed_request(inputs, truncate, options)
        return read_matrix(request, await self._call("Embed", request, timeout))

    async def embed_pages(
        self,
        inputs: Content | Iterable[EmbedInput],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[PageEmbedding]:
        """Like `embed`, and says which input and page each embedding is of."""
        request = requests.embed_request(inputs, truncate, options)
        return read_pages(await self._call("Embed", request, timeout))

    async def rerank(
        self,
        query: EmbedInput,
        documents: Content | Iterable[EmbedInput],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        """Returns the documents' indices and scores, best first."""
        request = requests.rerank_request(query, documents, options)
        return cast(api.RerankResponse, await self._call("Rerank", request, timeout))

    async def score(
        self,
        queries: Content | Iterable[EmbedInput],
        documents: Content | Iterable[EmbedInput],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> api.ScoreResponse:
        """Returns each document's score, with the only query or else with its own."""
        request = requests.score_request(queries, documents, options)
        return cast(api.ScoreResponse, await self._call("Score", request, timeout))

    async def model_info(self, *, model: str = "", timeout: float | None = None) -> api.ModelInfo:
        info = await self._call("GetModelInfo", api.GetModelInfoRequest(model=model), timeout)
        return cast(api.ModelInfo, info)

    async def _call(self, method: str, request: object, timeout: float | None) -> Any:
        attempts = Attempts(self._gateways, method, request, timeout)
        while True:
            with attempts.recovering():
                return await attempts.start()
            await asyncio.sleep(attempts.pause)

    async def close(self) -> None:
        self._gateways.closed = True
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
