"""One client's call, from before its body is read until its last byte is sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.task import Task
from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.errors import too_slow
from triptych.services.gateway.request.result import RequestResult
from triptych.services.gateway.request.validation import check_salt
from triptych.services.gateway.served_model import ServedModel
from triptych.services.gateway.tasks.transcribe import Transcriber
from triptych.services.runtime.identity import cache_salt

T = TypeVar("T")


class Request(Protocol):
    model: str
    priority: int
    cache_salt: str


class ClientCall:
    def __init__(
        self,
        ticket: AdmissionTicket,
        timeline: Timeline,
        result: RequestResult,
        tenant: str,
        model: Callable[[], ServedModel],
        held: contextlib.ExitStack,
        client_seconds: float,
    ) -> None:
        self.ticket, self._timeline, self._result, self._tenant = ticket, timeline, result, tenant
        self._model, self._held, self._client_seconds = model, held, client_seconds
        self._reply: ResponseStream | None = None
        self._answered = False

    async def enter(
        self, request: Request, task: Task, runs: int = 1
    ) -> tuple[ServedModel, RequestContext]:
        model = self._model()
        self._held.enter_context(model.in_use())
        adapter = await model.adapters.find(request.model)
        model.check_task(task)
        check_salt(request.cache_salt)
        self.ticket.run(request.priority, runs)
        salt = cache_salt(self._tenant, request.cache_salt)
        mm_hasher = model.mm_hasher(salt, adapter.digest_of("encoder"))
        return model, RequestContext(
            self.ticket,
            self._timeline,
            self._result,
            self._held,
            request.priority,
            adapter,
            mm_hasher,
        )

    async def answer(self, work: Awaitable[T]) -> T:
        """For work whose end is the call's success."""
        result, self._answered = await work, True
        return result

    async def begin(self, request: api.GenerateRequest) -> ResponseStream:
        model, ctx = await self.enter(request, Task.GENERATE, request.sampling.n)
        self._reply = await model.chat.begin(request, ctx)
        return self._reply

    async def tokenize(self, request: api.GenerateRequest) -> api.TokenizeResponse:
        model, ctx = await self.enter(request, Task.GENERATE)
        return await self.answer(model.chat.tokenize(request, ctx))

    async def encode(self, request: api.EncodeRequest) -> api.EncodeResponse:
        model, ctx = await self.enter(request, Task.GENERATE)
        return await self.answer(model.chat.encode(request, ctx))

    async def transcribe(self, request: api.TranscribeRequest) -> api.Transcript:
        model, ctx = await self.enter(request, Task.TRANSCRIPTION)
        return await self.answer(Transcriber(model.speech, request, ctx).whole(request.audio))

    async def embed(self, request: api.EmbedRequest) -> api.EmbedResponse:
        model, ctx = await self.enter(request, Task.EMBED)
        return await self.answer(model.embedder.embed(request, ctx))

    async def with_client(self, transfer: Awaitable[T]) -> T:
        """A client that stops reading or sending may not keep its place."""
        try:
            async with asyncio.timeout(self._client_seconds):
                return await transfer
        except TimeoutError:
            raise too_slow(self._client_seconds) from None

    @property
    def delivered(self) -> bool:
        return self._answered or bool(self._reply and self._reply.delivered)
