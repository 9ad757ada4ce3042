"""One client's call, from before its body is read until its last byte is sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from typing import Protocol, TypeVar

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.task import Task
from triptych.services.gateway.catalog import ModelCatalog
from triptych.services.gateway.model_slot import ModelSlot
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


class TaskRequest(Protocol):
    """The fields that the request messages of all tasks share."""

    model: str
    priority: int
    cache_salt: str


class ClientCall:
    """An admitted call, through which a protocol's handler runs a task on a served model."""

    def __init__(
        self,
        ticket: AdmissionTicket,
        timeline: Timeline,
        result: RequestResult,
        tenant: str,
        models: ModelCatalog,
        held: contextlib.ExitStack,
    ) -> None:
        self.ticket, self._timeline, self._result, self._tenant = ticket, timeline, result, tenant
        self._models, self._held = models, held
        self.slot: ModelSlot | None = None  # Once the request's model is known.
        self._stream: ResponseStream | None = None
        self._finished = False

    async def enter(
        self, request: TaskRequest, task: Task, choices: int = 1
    ) -> tuple[ServedModel, RequestContext]:
        """Binds the call to its model's current version until it ends, and counts it as running."""
        self.slot = slot = await self._models.find(request.model, task)
        self.model = model = slot.serving()
        self._held.enter_context(model.in_use())
        adapter = await self._models.adapter(slot, request.model)
        model.check_task(task)
        check_salt(request.cache_salt)
        self._result.choices = choices
        slot.recent.add(self._timeline.arrived, self._result)
        self.ticket.move_to(slot.admission)
        self.ticket.start(request.priority, choices)
        salt = cache_salt(self._tenant, request.cache_salt)
        mm_hasher = model.mm_hasher(salt, adapter.digest_of("encoder"))
        ticket, timeline, result, held = self.ticket, self._timeline, self._result, self._held
        ctx = RequestContext(ticket, timeline, result, held, request.priority, adapter, mm_hasher)
        return model, ctx

    async def finish(self, work: Awaitable[T]) -> T:
        """Awaits the call's last piece of work, after which the call counts as `ok`."""
        result, self._finished = await work, True
        return result

    async def generate(self, request: api.GenerateRequest) -> ResponseStream:
        model, ctx = await self.enter(
            request, Task.GENERATE, max(1, request.sampling.n) * max(1, len(request.prompts))
        )
        self._stream = await model.chat.begin(request, ctx)
        return self._stream

    async def tokenize(self, request: api.GenerateRequest) -> api.TokenizeResponse:
        model, ctx = await self.enter(request, Task.GENERATE)
        return await self.finish(model.chat.tokenize(request, ctx))

    async def detokenize(self, request: TaskRequest, token_ids: Sequence[int]) -> str:
        model, _ = await self.enter(request, Task.GENERATE)
        return await self.finish(model.chat.detokenize(token_ids))

    async def encode(self, request: api.EncodeRequest) -> api.EncodeResponse:
        model, ctx = await self.enter(request, Task.GENERATE)
        return await self.finish(model.chat.encode(request, ctx))

    async def transcribe(self, request: api.TranscribeRequest) -> api.Transcript:
        model, ctx = await self.enter(request, Task.TRANSCRIPTION)
        return await self.finish(Transcriber(model.speech, request, ctx).whole(request.audio))

    async def embed(self, request: api.EmbedRequest) -> api.EmbedResponse:
        model, ctx = await self.enter(request, Task.EMBED)
        return await self.finish(model.embedder.embed(request, ctx))

    async def rerank(self, request: api.RerankRequest) -> api.RerankResponse:
        model, ctx = await self.enter(request, Task.RERANK)
        return await self.finish(model.reranker.rerank(request, ctx))

    async def client_io(self, transfer: Awaitable[T]) -> T:
        """Awaits a read from or a write to the client, for at most `limits.client_seconds`."""
        seconds = self.ticket.limits.client_seconds
        try:
            async with asyncio.timeout(seconds):
                return await transfer
        except TimeoutError:
            raise too_slow(seconds) from None

    @property
    def delivered(self) -> bool:
        return self._finished or bool(self._stream and self._stream.delivered)
