"""One client's call, from before its body is read until its last byte is sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.admission import Ticket
from triptych.services.gateway.errors import too_slow
from triptych.services.gateway.reply import Reply
from triptych.services.gateway.served_model import ServedModel
from triptych.services.gateway.timeline import Timeline


class Call:
    def __init__(
        self,
        ticket: Ticket,
        timeline: Timeline,
        tenant: str,
        model_for: Callable[[str], ServedModel],
        held: contextlib.ExitStack,
        client_seconds: float,
    ) -> None:
        self.ticket, self._timeline, self._tenant = ticket, timeline, tenant
        self._model_for, self._held, self._client_seconds = model_for, held, client_seconds
        self._reply: Reply | None = None
        self._tokenized = False

    def _admit(self, request: api.GenerateRequest) -> ServedModel:
        model = self._model_for(request.model)
        self.ticket.run(request.priority, request.sampling.n)
        self._held.enter_context(model.in_use())
        return model

    async def tokenize(self, request: api.GenerateRequest) -> list[int]:
        tokens = await self._admit(request).tokenize(request, self.ticket, self._tenant)
        self._tokenized = True
        return tokens

    async def begin(self, request: api.GenerateRequest) -> Reply:
        model = self._admit(request)
        reply = await model.begin(request, self._timeline, self.ticket, self._tenant)
        self._reply = self._held.enter_context(contextlib.closing(reply))
        return reply

    async def with_client(self, transfer: Awaitable[object]) -> None:
        """A client that stops reading or sending may not keep its place."""
        try:
            async with asyncio.timeout(self._client_seconds):
                await transfer
        except TimeoutError:
            raise too_slow(self._client_seconds) from None

    @property
    def delivered(self) -> bool:
        return self._tokenized or bool(self._reply and self._reply.delivered)
