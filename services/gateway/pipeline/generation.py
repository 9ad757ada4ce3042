"""Leads one choice of a request through encoding, prefill and decode."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc

from triptych.protos.internal import kv_pb2, lm_pb2
from triptych.runners.interface.request import (
    SampledToken,
    SamplingParams,
    blocks_for,
)
from triptych.services.config.topology import Role
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline import embeddings
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.handoff import Inbox, hand_off
from triptych.services.gateway.pipeline.lm_call import LmCall
from triptych.services.gateway.pipeline.lm_session import LmSession
from triptych.services.gateway.pipeline.retries import RetryPolicy
from triptych.services.gateway.prompt.builder import Prompt
from triptych.services.gateway.request.errors import too_long
from triptych.services.gateway.routing.peer import Peer, PeerError
from triptych.services.gateway.routing.policy import TRANSFER_COST, pick_for_local_prefill, pick_lm
from triptych.services.gateway.routing.registry import PeerRegistry
from triptych.services.lm.wire import item_message, sampling_params_message
from triptych.services.lm_protocol.block_hashes import BlockHasher
from triptych.services.runtime.logs import fields

log = logging.getLogger(__name__)

# A request that has made this many tokens in one attempt did not crash its earlier replicas.
PROBATION_TOKENS = 16


@dataclass(frozen=True)
class Pipeline:
    """The replicas, encodings and metrics that all of a model's requests share."""

    peers: PeerRegistry
    coordinator: embeddings.EncodeCoordinator
    metrics: Metrics
    local_prefill_tokens: int
    quarantine: asyncio.Lock = field(default_factory=asyncio.Lock)
    sessions: dict[Peer, LmSession] = field(default_factory=dict)


@dataclass(frozen=True)
class GenerationJob:
    """The inputs of a generation, which are all that a replica needs to start or resume it."""

    prompt: Prompt
    files: Sequence[embeddings.FileUnits]
    sampling_params: SamplingParams
    grammar: str = ""
    # Called before the first token is added, with the message that has the prompt's outputs.
    on_prefill: Callable[[lm_pb2.Tokens], None] | None = None
    prediction: Sequence[int] = ()
    leads: bool = True  # Its prompt's first choice, which reports the prompt's usage and logprobs.
    # False if the request has run these units already, as each later pass over a window of speech
    # has. What the job then finds in a cache is the request's own work, and no hit.
    first_pass: bool = True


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
        self._calls: list[LmCall] = []  # Those of the present attempt.
        self._inbox, self._last_token_time = Inbox(), 0.0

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
        self._fit_context(peers.context_length())
        if self._output.finished:
            self._on_tokens()
            return
        start, self._inbox = self._start_message(), Inbox()
        hashes = self._block_hasher.of(self._job.prompt.tokens + self._output.tokens)[:]
        try:
            if await self._try_local_prefill(start, hashes):
                return
            call = self._open_call(pick_lm(candidates, hashes, 1), start, hashes)
            if not call.hands_off:
                return await self._finish(call)
            open_decode = partial(self._open_decode, call.peer, start, hashes)
            if decode := await hand_off(call, self._inbox, open_decode, self._ctx):
                await self._finish(decode)
        finally:
            while self._calls:
                self._calls.pop().close()

    def _fit_context(self, context_length: int) -> None:
        """Each replica fits its context to its memory, so a later attempt may have less room."""
        length = len(self._job.prompt.tokens)
        if length >= context_length and not self._output.tokens:
            what = f"a prompt of {length} tokens and an answer of 1"
            raise too_long(what, context_length, prompt_tokens=length)
        self._output.fit(context_length - length)

    async def _try_local_prefill(self, start: lm_pb2.Start, hashes: list[bytes]) -> bool:
        """Skips the hand-off if a decode replica lacks only a few tokens of text. The gateway's
        view of its cache is a guess, so the replica may refuse. Returns whether it has answered."""
        peers, most = self._pipeline.peers, self._pipeline.local_prefill_tokens
        if not most or not (decoders := peers.ready(Role.DECODE)):
            return False
        candidates, items = decoders + peers.ready(Role.LM), self._job.prompt.items
        if not (peer := pick_for_local_prefill(candidates, hashes, len(start.tokens), items, most)):
            return False
        start.max_local_prefill = most
        call = self._open_call(peer, start, hashes)
        start.max_local_prefill = 0
        try:
            await self._finish(call)
        except PeerError as error:
            if error.code is not grpc.StatusCode.FAILED_PRECONDITION:
                raise
            call.close()
        return self._output.finished

    async def _open_decode(
        self, prefill: Peer, start: lm_pb2.Start, hashes: list[bytes], ticket: kv_pb2.KvTicket
    ) -> LmCall:
        peers = self._pipeline.peers

        def others() -> list[Peer]:
            """If prefill has switched to decode, it could wait for the blocks that it holds."""
            decoders = peers.ready(Role.DECODE)
            return [p for p in decoders if p is not prefill] if prefill in decoders else decoders

        candidates = await peers.wait_for("decode", others)
        peer = pick_lm(candidates, hashes, TRANSFER_COST)
        if peer.load.context_length < start.max_length:  # It became ready during this attempt.
            raise PeerError(peer, grpc.StatusCode.ABORTED, "its context is shorter", accepted=False)
        start.ticket.CopyFrom(ticket)
        return self._open_call(peer, start, hashes)

    async def _finish(self, call: LmCall) -> None:
        """Waits while a call's tokens arrive, until the answer is complete."""
        while (news := await self._inbox.get())[1] is not None:
            if isinstance(error := news[1], Exception) and not news[0].closed:
                raise error
        # A chat's next turn begins with this answer. Its last token has no KV.
        tokens = self._job.prompt.tokens + self._output.tokens[:-1]
        call.peer.remember_prefix(self._block_hasher.of(tokens))

    def _start_message(self) -> lm_pb2.Start:
        prompt, output, params = self._job.prompt, self._output, self._job.sampling_params
        if params.prompt_logprobs is not None and (output.tokens or not self._job.leads):
            params = replace(params, prompt_logprobs=None)  # They have come already.
        return lm_pb2.Start(
            compatibility_id=self._pipeline.peers.compatibility_id,
            request_id=self.id,
            tokens=prompt.tokens + output.tokens,
            items=map(item_message, prompt.items),
            sampling_params=sampling_params_message(params),
            max_length=len(prompt.tokens) + max(1, output.max_tokens),
            stop_tokens=output.stop_tokens,
            priority=self._ctx.priority,
            salt=self._ctx.prefix_salt,
            grammar=self._job.grammar,
            prediction=self._job.prediction,
            adapter=self._ctx.adapter.digest_of("lm"),
        )

    def _open_call(self, peer: Peer, start: lm_pb2.Start, hashes: list[bytes]) -> LmCall:
        sessions = self._pipeline.sessions
        session = sessions.get(peer) or LmSession(peer, sessions)
        blocks = blocks_for(len(start.tokens)) - peer.cached_blocks(hashes)
        peer.remember_prefix(hashes)
        self._calls.append(LmCall(session, start, self, blocks, self._retries.has_strikes))
        return self._calls[-1]

    def on_event(self, call: LmCall, event: lm_pb2.LmEvent) -> None:
        match event.WhichOneof("kind"):
            case "need":  # At any time, since a preemption repeats the prefill.
                need = event.need
                self._needed.update(need.mm_hashes)
                # This task outlives a failed call, so that the encodings go on for the next one.
                self._spawn(self._embeddings.ensure(need.mm_hashes, need.again, call.send_ready))
            case "tokens":
                if is_first := bool(call.prefill_tokens):
                    self._record_prefill(call, event.tokens)
                for token in event.tokens.tokens:
                    self.on_token(call, token)
                if is_first and call.hands_off:
                    self._inbox.put_nowait((call, event))
            case "drafts":
                self._record_drafts(event.drafts)
            case _:
                self._inbox.put_nowait((call, event))

    def on_error(self, call: LmCall, error: Exception) -> None:
        self._inbox.put_nowait((call, error))

    def on_token(self, call: LmCall, token: SampledToken | lm_pb2.SampledToken) -> None:
        output, metrics, now = self._output, self._pipeline.metrics, time.monotonic()
        if output.finished:  # By a stop string, of which the replica knows nothing.
            return
        output.add(token)
        result = self._ctx.result
        if output.max_tokens:
            self._usage.completion_tokens += 1
            metrics.generated_tokens.inc()
        if self._attempt_tokens:
            seconds = now - self._last_token_time
            metrics.token_seconds.observe(seconds)
            self._timeline.add("decode", call.replica, self._last_token_time, 1, seconds, now)
        self._last_token_time = result.last_token_at = now
        result.first_token_at = result.first_token_at or now
        self._attempt_tokens += 1
        self._retries.note_progress()
        if self._attempt_tokens == PROBATION_TOKENS:
            self._retries.clear_strikes()
        if output.finished:
            call.ended = not output.hit_stop_string
            self._inbox.put_nowait((call, None))
        self._on_tokens()

    def _record_drafts(self, drafts: lm_pb2.Drafts) -> None:
        usage, counter = self._usage, self._pipeline.metrics.draft_tokens
        counter.labels(drafts.drafter, "accepted").inc(drafts.accepted)
        counter.labels(drafts.drafter, "rejected").inc(drafts.rejected)
        usage.accepted_draft_tokens += drafts.accepted
        usage.rejected_draft_tokens += drafts.rejected
        if drafts.drafter == "prediction":
            usage.accepted_prediction_tokens += drafts.accepted
            usage.rejected_prediction_tokens += drafts.rejected

    def _record_prefill(self, call: LmCall, message: lm_pb2.Tokens) -> None:
        job, metrics, cached = self._job, self._pipeline.metrics, message.cached_tokens
        computed = call.prefill_tokens - cached
        self._timeline.add("prefill", call.replica, call.opened, computed, message.prefill_seconds)
        call.end_prefill()
        self._ctx.until_prefill.close()
        # A resume or a later choice finds the request's own work in the cache, which is no hit.
        if self._output.tokens or not job.leads:
            return
        if not self._usage.completion_tokens:
            metrics.first_token_seconds.observe(time.monotonic() - self._timeline.arrived)
        metrics.prompt_tokens.inc(len(job.prompt.tokens))
        if job.first_pass:
            self._usage.cached_tokens += cached
            metrics.cached_tokens.inc(cached)
            units = sum(len(item.units) for item in job.prompt.items)
            metrics.reused_units.labels("lm").inc(units - len(self._needed))
        if job.on_prefill:
            job.on_prefill(message)
