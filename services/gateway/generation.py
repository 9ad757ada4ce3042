"""Leads one request through encoding, prefill and decode."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from triptych.protos.internal import kv_pb2, lm_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.request import Draw
from triptych.services.gateway.answer import Answer
from triptych.services.gateway.encodings import Encodings
from triptych.services.gateway.errors import RequestError, internal, unavailable
from triptych.services.gateway.leg import Leg, LegError
from triptych.services.gateway.media import Media
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.peers import Peer, Peers
from triptych.services.gateway.prompt import Prompt
from triptych.services.gateway.routing import TRANSFER_COST, pick_lm
from triptych.services.gateway.timeline import Timeline
from triptych.services.lm.prefix import PrefixKeys
from triptych.services.lm.wire import draw_message, item_message
from triptych.services.logs import fields
from triptych.services.topology import Role

log = logging.getLogger(__name__)

# Bounded, so that one poisonous request cannot fell a whole pool. Preemption is no failure.
MAX_FAILURES = 3
# Only a replica itself gives these. gRPC may report a lost connection as INTERNAL or UNKNOWN.
FINAL_CODES = (grpc.StatusCode.DATA_LOSS, grpc.StatusCode.INVALID_ARGUMENT)


@dataclass(frozen=True)
class Backend:
    """What all of a gateway's requests share."""

    peers: Peers
    encodings: Encodings
    metrics: Metrics


class Generation:
    """Runs in tasks of its own from construction until `close`, whatever its reader's pace.

    It keeps the prompt, the media and the tokens so far, so it can always resume through prefill.
    """

    def __init__(
        self,
        backend: Backend,
        timeline: Timeline,
        prompt: Prompt,
        media: Sequence[Media],
        draw: Draw,
        answer: Answer,
    ) -> None:
        self.id = timeline.request_id
        self._backend, self._timeline = backend, timeline
        self._prompt, self._draw, self._answer = prompt, draw, answer
        self._media = {mm_hash: file for file in media for mm_hash in file.cut.hashes}
        self._prefix = PrefixKeys(prompt.items)
        self._usage = timeline.usage
        self._usage.prompt_tokens = len(prompt.tokens)
        self._usage.media_units = sum(len(item.units) for item in prompt.items)
        self._needed: set[bytes] = set()
        self._news = asyncio.Event()
        self._error: RequestError | None = None
        self._supplies: set[asyncio.Task[None]] = set()
        self._task = self._spawn(self._run())
        self._task.add_done_callback(lambda _: self._news.set())
        self.delivered = False  # The reader has had the last piece.

    async def next_piece(self) -> api.GenerateResponse:
        """Waits for news, and returns all that is new. Raises RequestError."""
        await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        piece = api.GenerateResponse(request_id=self.id, choices=[self._answer.take()])
        if self._answer.finished:
            self.delivered = True
            piece.usage.CopyFrom(self._usage)
            piece.stages.extend(self._timeline.stages())
        return piece

    async def whole(self) -> api.GenerateResponse:
        await asyncio.wait([self._task])
        return await self.next_piece()

    def close(self) -> None:
        for task in (self._task, *self._supplies):
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._supplies.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if not isinstance(error, RequestError):
            log.error("A request failed.", exc_info=error, extra=fields(request_id=self.id))
            error = internal(f"the gateway failed; its log has request {self.id}")
        self._error = self._error or error
        self.close()

    async def _run(self) -> None:
        failures = 0
        while not self._answer.finished:
            before = len(self._answer.tokens)
            try:
                await self._attempt()
            except LegError as error:
                if error.code in FINAL_CODES:
                    raise internal(str(error)) from None
                progressed = len(self._answer.tokens) > before
                if error.code != grpc.StatusCode.ABORTED or not progressed:
                    failures += 1
                    log.warning("A request lost %s", error, extra=fields(request_id=self.id))
                if failures > MAX_FAILURES:
                    raise unavailable(f"failed {failures} times, last on {error}") from None
                self._backend.metrics.resumes.inc()

    async def _attempt(self) -> None:
        peers = self._backend.peers
        candidates = await peers.wait_for("prefill or decode", peers.prefillers)
        with contextlib.closing(self._open(candidates)) as prefill:
            await self._prefill(prefill)
            if self._answer.finished:
                return
            if prefill.peer.status.role == Role.LM:
                return await self._decode(prefill)
            handoff = (await prefill.receive()).handoff
            prefill.keep_lease(handoff.lease_seconds)
            candidates = await peers.wait_for("decode", lambda: peers.ready(Role.DECODE))
            with contextlib.closing(self._open(candidates, handoff.ticket)) as decode:
                pulled = (await decode.receive()).pulled_tokens
                prefill.close()
                self._timeline.add("transfer", decode.replica, decode.opened, pulled)
                await self._decode(decode)

    def _open(self, candidates: list[Peer], ticket: kv_pb2.KvTicket | None = None) -> Leg:
        prompt, answer = self._prompt, self._answer
        keys = self._prefix.of(prompt.tokens) if len(candidates) > 1 else []
        start = lm_pb2.Start(
            compatibility_id=self._backend.peers.compatibility_id,
            request_id=self.id,
            tokens=prompt.tokens + answer.tokens,
            items=map(item_message, prompt.items),
            draw=draw_message(self._draw),
            max_length=len(prompt.tokens) + answer.max_tokens,
            stop_tokens=answer.stop_tokens,
            ticket=ticket,
        )
        return Leg(pick_lm(candidates, keys, TRANSFER_COST if ticket else 1), start)

    async def _prefill(self, leg: Leg) -> None:
        frame = await self._next_tokens(leg)
        self._timeline.add(
            "prefill", leg.replica, leg.opened, leg.prefill_tokens - frame.cached_tokens
        )
        leg.end_prefill()
        for file in self._media.values():
            file.forget_units()
        if not self._answer.tokens:  # A resume finds its own work in the cache, which is no hit.
            self._usage.cached_tokens = frame.cached_tokens
            metrics = self._backend.metrics
            metrics.first_token_seconds.observe(time.monotonic() - self._timeline.arrived)
            metrics.prompt_tokens.inc(self._usage.prompt_tokens)
            metrics.cached_tokens.inc(frame.cached_tokens)
            metrics.reused_units.labels("lm").inc(self._usage.media_units - len(self._needed))
        self._add(frame)

    async def _decode(self, leg: Leg) -> None:
        started = last = time.monotonic()
        while not self._answer.finished:
            count, now = self._add(await self._next_tokens(leg)), time.monotonic()
            self._timeline.add("decode", leg.replica, started, count, now)
            self._backend.metrics.token_seconds.observe((now - last) / max(1, count))
            last = now

    async def _next_tokens(self, leg: Leg) -> lm_pb2.Tokens:
        """An LM may need units at any time, since preemption makes it prefill again."""
        while (event := await leg.receive()).HasField("need"):
            self._needed.update(event.need.mm_hashes)
            self._supplies.add(self._spawn(self._supply(leg, event.need)))
        return event.tokens

    def _add(self, frame: lm_pb2.Tokens) -> int:
        before = len(self._answer.tokens)
        for token in frame.tokens:
            self._answer.add(token)
        self._usage.completion_tokens = len(self._answer.tokens)
        self._news.set()
        count = len(self._answer.tokens) - before
        self._backend.metrics.generated_tokens.inc(count)
        return count

    async def _supply(self, leg: Leg, need: lm_pb2.Need) -> None:
        """Outlives a failed leg, so that the encodings go on for the next one."""
        with self._backend.encodings.claim(need.mm_hashes, self._media, need.again) as tasks:
            for mm_hash, task in zip(need.mm_hashes, tasks, strict=True):
                if encoded := await asyncio.shield(task):
                    self._usage.encoded_units += 1
                    self._timeline.add("encode", encoded.replica, encoded.started, 1, encoded.ended)
                leg.send(lm_pb2.LmCommand(ready=mm_hash))
