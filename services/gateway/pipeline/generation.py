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
from triptych.runners.interface.request import SamplingParams
from triptych.services.config.topology import Role
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline import embeddings
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.lm_call import LmCall
from triptych.services.gateway.pipeline.retries import RetryPolicy
from triptych.services.gateway.prompt.builder import Prompt
from triptych.services.gateway.routing.peer import Peer, PeerError
from triptych.services.gateway.routing.policy import TRANSFER_COST, pick_lm
from triptych.services.gateway.routing.registry import PeerRegistry
from triptych.services.lm.block_hashes import BlockHasher
from triptych.services.lm.wire import item_message, sampling_params_message
from triptych.services.runtime.logs import fields

log = logging.getLogger(__name__)

# A request that has made this many tokens in one attempt did not crash its earlier replicas.
PROBATION_TOKENS = 16


@dataclass(frozen=True)
class Pipeline:
    """The replicas, encodings, metrics and quarantine that all of a model's requests share."""

    peers: PeerRegistry
    coordinator: embeddings.EncodeCoordinator
    metrics: Metrics
    quarantine: asyncio.Lock


@dataclass(frozen=True)
class GenerationJob:
    """The inputs of a generation, which are all that a replica needs to start or resume it."""

    prompt: Prompt
    files: Sequence[embeddings.FileUnits]
    sampling_params: SamplingParams
    grammar: str = ""


class Generation:
    """Generates one choice. It keeps its job and its tokens, so it can resume through prefill."""

    def __init__(
        self,
        pipeline: Pipeline,
        ctx: RequestContext,
        job: GenerationJob,
        output: OutputProcessor,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        on_tokens: Callable[[], None],
    ) -> None:
        """`spawn` runs a task until the request ends. `on_tokens` is called as the output grows."""
        self._pipeline, self._ctx, self._job, self._output = pipeline, ctx, job, output
        self._spawn, self._on_tokens = spawn, on_tokens
        self.id, self._timeline = ctx.timeline.request_id, ctx.timeline
        self._embeddings = embeddings.EmbeddingProvider(pipeline.coordinator, job.files, ctx)
        self._block_hasher = BlockHasher(job.prompt.items, ctx.prefix_salt)
        self._retries, self._attempt_tokens = RetryPolicy(pipeline.peers, pipeline.quarantine), 0
        self._usage = ctx.result.usage
        self._needed: set[bytes] = set()

    async def run(self) -> None:
        while not self._output.finished:
            self._attempt_tokens = 0
            try:
                async with self._retries.attempt(), self._ctx.adapter.send_if_missing("lm"):
                    await self._attempt()
            except PeerError as error:
                error.raise_if_final()
                replica_is_healthy = error.code == grpc.StatusCode.ABORTED
                if not replica_is_healthy:
                    log.warning("A request lost %s", error, extra=fields(request_id=self.id))
                self._retries.record_failure(str(error), error.accepted and not replica_is_healthy)
                self._pipeline.metrics.resumes.inc()

    async def _attempt(self) -> None:
        peers = self._pipeline.peers
        candidates = await peers.wait_for("prefill or decode", peers.prefill_candidates)
        with contextlib.closing(self._open_call(candidates)) as prefill:
            await self._prefill(prefill)
            if self._output.finished:
                return
            if prefill.peer.status.role == Role.LM:
                return await self._decode(prefill)
            handoff = (await prefill.receive()).handoff
            prefill.keep_renewing_lease(handoff.lease_seconds)
            candidates = await peers.wait_for("decode", lambda: peers.ready(Role.DECODE))
            with contextlib.closing(self._open_call(candidates, handoff.ticket)) as decode:
                pulled = (await decode.receive()).pulled_tokens
                prefill.close()
                self._timeline.add("transfer", decode.replica, decode.opened, pulled)
                await self._decode(decode)

    def _open_call(self, candidates: list[Peer], ticket: kv_pb2.KvTicket | None = None) -> LmCall:
        prompt, output = self._job.prompt, self._output
        keys = self._block_hasher.of(prompt.tokens) if len(candidates) > 1 else []
        start = lm_pb2.Start(
            compatibility_id=self._pipeline.peers.compatibility_id,
            request_id=self.id,
            tokens=prompt.tokens + output.tokens,
            items=map(item_message, prompt.items),
            sampling_params=sampling_params_message(self._job.sampling_params),
            max_length=len(prompt.tokens) + output.max_tokens,
            stop_tokens=output.stop_tokens,
            ticket=ticket,
            priority=self._ctx.priority,
            salt=self._ctx.prefix_salt,
            grammar=self._job.grammar,
            adapter=self._ctx.adapter.digest_of("lm"),
        )
        return LmCall(pick_lm(candidates, keys, TRANSFER_COST if ticket else 1), start)

    async def _prefill(self, call: LmCall) -> None:
        frame = await self._next_tokens(call)
        computed = call.prefill_tokens - frame.cached_tokens
        self._timeline.add("prefill", call.replica, call.opened, computed)
        call.end_prefill()
        # A resume or a later choice finds the request's own work in the cache, which is no hit.
        if not self._usage.completion_tokens:
            self._usage.cached_tokens = frame.cached_tokens
            metrics = self._pipeline.metrics
            metrics.first_token_seconds.observe(time.monotonic() - self._timeline.arrived)
            metrics.prompt_tokens.inc(len(self._job.prompt.tokens))
            metrics.cached_tokens.inc(frame.cached_tokens)
            units = sum(len(item.units) for item in self._job.prompt.items)
            metrics.reused_units.labels("lm").inc(units - len(self._needed))
        self._add_tokens(frame)

    async def _decode(self, call: LmCall) -> None:
        started = last = time.monotonic()
        while not self._output.finished:
            count, now = self._add_tokens(await self._next_tokens(call)), time.monotonic()
            self._timeline.add("decode", call.replica, started, count, now)
            self._pipeline.metrics.token_seconds.observe((now - last) / max(1, count))
            last = now

    async def _next_tokens(self, call: LmCall) -> lm_pb2.Tokens:
        """Waits for tokens. A Need may come first at any time, since preemption repeats prefill."""
        while (event := await call.receive()).HasField("need"):
            need = event.need
            self._needed.update(need.mm_hashes)
            # This task outlives a failed LmCall, so that the encodings go on for the next one.
            self._spawn(self._embeddings.ensure(need.mm_hashes, need.again, call.send_ready))
        return event.tokens

    def _add_tokens(self, frame: lm_pb2.Tokens) -> int:
        before = len(self._output.tokens)
        for token in frame.tokens:
            self._output.add(token)
        count = len(self._output.tokens) - before
        self._usage.completion_tokens += count
        self._on_tokens()
        self._pipeline.metrics.generated_tokens.inc(count)
        self._attempt_tokens += count
        self._retries.note_progress()
        if self._attempt_tokens >= PROBATION_TOKENS:
            self._retries.clear_strikes()
        return count
