"""Leads one choice of a request through encoding, prefill and decode."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from triptych.protos.internal import kv_pb2, lm_pb2
from triptych.runners.request import Draw
from triptych.services.gateway.encodings import Encodings, File, Supply
from triptych.services.gateway.leg import Leg
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.peer import Peer, PeerError
from triptych.services.gateway.peers import Peers
from triptych.services.gateway.retries import Retries
from triptych.services.gateway.routing import TRANSFER_COST, pick_lm
from triptych.services.gateway.scope import Scope
from triptych.services.gateway.text.answer import Answer
from triptych.services.gateway.text.prompt import Prompt
from triptych.services.lm.prefix import PrefixKeys
from triptych.services.lm.wire import draw_message, item_message
from triptych.services.logs import fields
from triptych.services.topology import Role

log = logging.getLogger(__name__)

# A request that has made this many tokens in one attempt is not what felled its earlier replicas.
PROBATION_TOKENS = 16


@dataclass(frozen=True)
class Backend:
    """What all of a gateway's requests share."""

    peers: Peers
    encodings: Encodings
    metrics: Metrics
    quarantine: asyncio.Lock


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    files: Sequence[File]
    draw: Draw
    grammar: str = ""


class Generation:
    """It keeps the prompt, the media and the tokens so far, so it can resume through prefill."""

    def __init__(
        self,
        backend: Backend,
        scope: Scope,
        job: Job,
        answer: Answer,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        announce: Callable[[], None],
    ) -> None:
        """`spawn` runs a task until the request ends. `announce` says that the answer has grown."""
        self._spawn, self._announce_news = spawn, announce
        self._scope, timeline = scope, scope.timeline
        self.id, prompt = timeline.request_id, job.prompt
        self._backend, self._timeline, self._job, self._answer = backend, timeline, job, answer
        self._supply = Supply(backend.encodings, job.files, scope)
        self._prefix = PrefixKeys(prompt.items, scope.prefix_salt)
        self._retries, self._attempt_tokens = Retries(backend.peers, backend.quarantine), 0
        self._usage = timeline.usage
        self._needed: set[bytes] = set()

    async def run(self) -> None:
        while not self._answer.finished:
            self._attempt_tokens = 0
            try:
                async with self._retries.attempt(), self._scope.adapter.supplied("lm"):
                    await self._attempt()
            except PeerError as error:
                error.raise_if_final()
                replica_is_well = error.code == grpc.StatusCode.ABORTED
                if not replica_is_well:
                    log.warning("A request lost %s", error, extra=fields(request_id=self.id))
                self._retries.failed(str(error), error.accepted and not replica_is_well)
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
        prompt, answer = self._job.prompt, self._answer
        keys = self._prefix.of(prompt.tokens) if len(candidates) > 1 else []
        start = lm_pb2.Start(
            compatibility_id=self._backend.peers.compatibility_id,
            request_id=self.id,
            tokens=prompt.tokens + answer.tokens,
            items=map(item_message, prompt.items),
            draw=draw_message(self._job.draw),
            max_length=len(prompt.tokens) + answer.max_tokens,
            stop_tokens=answer.stop_tokens,
            ticket=ticket,
            priority=self._scope.priority,
            salt=self._scope.prefix_salt,
            grammar=self._job.grammar,
            adapter=self._scope.adapter.digest_of("lm"),
        )
        return Leg(pick_lm(candidates, keys, TRANSFER_COST if ticket else 1), start)

    async def _prefill(self, leg: Leg) -> None:
        frame = await self._next_tokens(leg)
        self._timeline.add(
            "prefill", leg.replica, leg.opened, leg.prefill_tokens - frame.cached_tokens
        )
        leg.end_prefill()
        # A resume or a later choice finds the request's own work in the cache, which is no hit.
        if not self._usage.completion_tokens:
            self._usage.cached_tokens = frame.cached_tokens
            metrics = self._backend.metrics
            metrics.first_token_seconds.observe(time.monotonic() - self._timeline.arrived)
            metrics.prompt_tokens.inc(len(self._job.prompt.tokens))
            metrics.cached_tokens.inc(frame.cached_tokens)
            units = sum(len(item.units) for item in self._job.prompt.items)
            metrics.reused_units.labels("lm").inc(units - len(self._needed))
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
            # This outlives a failed leg, so that the encodings go on for the next one.
            self._spawn(self._supply.ensure(event.need.mm_hashes, event.need.again, leg.announce))
        return event.tokens

    def _add(self, frame: lm_pb2.Tokens) -> int:
        before = len(self._answer.tokens)
        for token in frame.tokens:
            self._answer.add(token)
        count = len(self._answer.tokens) - before
        self._usage.completion_tokens += count
        self._announce_news()
        self._backend.metrics.generated_tokens.inc(count)
        self._attempt_tokens += count
        self._retries.moved()
        if self._attempt_tokens >= PROBATION_TOKENS:
            self._retries.acquit()
        return count
