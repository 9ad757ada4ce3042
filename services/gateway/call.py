"""One client's call, from before its body is read until its last byte is sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.models.family import Task
from triptych.services.gateway.admission import Ticket
from triptych.services.gateway.errors import too_slow
from triptych.services.gateway.reply import Reply
from triptych.services.gateway.scope import Scope
from triptych.services.gateway.served_model import ServedModel
from triptych.services.gateway.speech.transcriber import Transcriber
from triptych.services.gateway.timeline import Timeline
from triptych.services.gateway.validation import check_salt
from triptych.services.identity import cache_salt

T = TypeVar("T")


class Request(Protocol):
    model: str
    priority: int
    cache_salt: str


class Call:
    def __init__(
        self,
        ticket: Ticket,
        timeline: Timeline,
        tenant: str,
        model: Callable[[], ServedModel],
        held: contextlib.ExitStack,
        client_seconds: float,
    ) -> None:
        self.ticket, self._timeline, self._tenant = ticket, timeline, tenant
        self._model, self._held, self._client_seconds = model, held, client_seconds
        self._reply: Reply | None = None
        self._answered = False

    async def enter(self, request: Request, task: Task, runs: int = 1) -> tuple[ServedModel, Scope]:
        model = self._model()
        self._held.enter_context(model.in_use())
        adapter = await model.adapters.find(request.model)
        model.check_task(task)
        check_salt(request.cache_salt)
        self.ticket.run(request.priority, runs)
        salt = cache_salt(self._tenant, request.cache_salt)
        namer = model.namer(salt, adapter.digest_of("encoder"))
        return model, Scope(
            self.ticket, self._timeline, self._held, request.priority, adapter, namer
        )

    async def answer(self, work: Awaitable[T]) -> T:
        """For work whose end is the call's success."""
        result, self._answered = await work, True
        return result

    async def begin(self, request: api.GenerateRequest) -> Reply:
        model, scope = await self.enter(request, Task.GENERATE, request.sampling.n)
        self._reply = await model.chat.begin(request, scope)
        return self._reply

    async def tokenize(self, request: api.GenerateRequest) -> api.TokenizeResponse:
        model, scope = await self.enter(request, Task.GENERATE)
        return await self.answer(model.chat.tokenize(request, scope))

    async def encode(self, request: api.EncodeRequest) -> api.EncodeResponse:
        model, scope = await self.enter(request, Task.GENERATE)
        return await self.answer(model.chat.encode(request, scope))

    async def transcribe(self, request: api.TranscribeRequest) -> api.Transcript:
        model, scope = await self.enter(request, Task.TRANSCRIPTION)
        return await self.answer(Transcriber(model.speech, request, scope).whole(request.audio))

    async def embed(self, request: api.EmbedRequest) -> api.EmbedResponse:
        model, scope = await self.enter(request, Task.EMBED)
        return await self.answer(model.embedder.embed(request, scope))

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
