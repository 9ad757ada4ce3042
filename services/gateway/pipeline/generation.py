"""Generates one choice of a request: drives attempts over gRPC, until one completes the answer."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grpc import StatusCode

from triptych.protos.internal import lm_pb2
from triptych.runners.interface.request import BLOCK_TOKENS, SampledToken
from triptych.runners.interface.sampling import SamplingParams
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.observability.usage import TIER_FIELDS
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline import embeddings
from triptych.services.gateway.pipeline.attempt import Attempt, Call, State
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.lm_session import LmCall, LmSession
from triptych.services.gateway.pipeline.retries import RetryPolicy
from triptych.services.gateway.pipeline.text_threads import TextThreads
from triptych.services.gateway.prompt.builder import Prompt
from triptych.services.gateway.request.errors import too_long
from triptych.services.gateway.routing.cache_index import POOL, Prefix
from triptych.services.gateway.routing.peer import Peer, PeerError
from triptych.services.gateway.routing.prefix_costs import PeerReadCost
from triptych.services.gateway.routing.registry import PeerRegistry
from triptych.services.lm_protocol.block_hashes import BlockHasher
from triptych.services.lm_protocol.wire import item_message, sampling_params_message, share_message
from triptych.services.runtime.logs import fields

log = logging.getLogger(__name__)

# A request that has made this many tokens in one attempt did not crash its earlier replicas.
PROBATION_TOKENS = 16


@dataclass(frozen=True)
class Pipeline:
    """The replicas, encodings, threads and metrics that all of a model's requests share."""

    peers: PeerRegistry
    coordinator: embeddings.EncodeCoordinator
    metrics: Metrics
    local_prefill_tokens: int
    # Generations that are suspected of crashing LM replicas take turns at this lock.
    quarantine: asyncio.Lock = field(default_factory=asyncio.Lock)
    sessions: dict[Peer, LmSession] = field(default_factory=dict)
    peer_read_cost: PeerReadCost = field(default_factory=PeerReadCost)
    threads: TextThreads = field(default_factory=TextThreads)


@dataclass(frozen=True)
class GenerationJob:
    """The inputs of a generation, which are all that a replica needs to start or resume it."""

    prompt: Prompt
    files: Sequence[embeddings.FileUnits]
    sampling_params: SamplingParams
    grammar: str = ""
    # This gets the message with the prompt's outputs, before the first token is added.
    on_prefill: Callable[[lm_pb2.Tokens], None] | None = None
    prediction: Sequence[int] = ()
    page_texts: Sequence[bytes] = field(default=(), repr=False)
    leads: bool = True  # A prompt's first choice reports the prompt's usage and logprobs.
    # False if the request has run these units already, as each later pass over a window of speech
    # has. What the job then finds in a cache is the request's own work, and no hit.
    first_pass: bool = True


class Generation:
    """Generates one choice. It keeps its job and its tokens, so it can resume through prefill."""

    _attempt: Attempt[Peer]

    def __init__(
        self,
        pipeline: Pipeline,
        ctx: RequestContext,
        job: GenerationJob,
        output: OutputProcessor,
        spawn: Callable[[Coroutine[Any, Any, object]], object],
        on_tokens: Callable[[], None],
    ) -> None:
        """`spawn` runs a task until the request ends. `on_tokens` is called as the output grows."""
        self._pipeline = pipeline
        self._ctx = ctx
        self._job = job
        self._output = output
        self._spawn = spawn
        self._on_tokens = on_tokens
        self._usage = ctx.result.usage
        self._embeddings = embeddings.EmbeddingProvider(pipeline.coordinator, job.files, ctx)
        self._block_hasher = BlockHasher(job.prompt.items, ctx.prefix_salt)
        self._retries = RetryPolicy(pipeline.peers, pipeline.quarantine, ctx.share.background)
        self._needed_units: set[bytes] = set()
        self._calls: dict[Call[Peer], LmCall] = {}
        self._state_changed = asyncio.Event()
        self._crash: Exception | None = None  # Raised in a session's task, for `run` to raise.
        self._attempt_tokens = 0
        self._last_token_time = 0.0

    async def run(self) -> None:
        while not self._output.finished:
            async with self._retries.attempt():
                return await self._run_attempt()
            self._pipeline.metrics.resumes.inc()
            self._ctx.timeline.begin_attempt()
            error = self._retries.last_error
            if error and error.code is not StatusCode.ABORTED:
                extra = fields(request_id=self._ctx.timeline.request_id)
                log.warning("A request lost %s", error, extra=extra)

    async def _run_attempt(self) -> None:
        """Returns once the answer is complete. Raises PeerError or RequestError."""
        peers = self._pipeline.peers
        prompt = self._job.prompt
        with self._ctx.timeline.waiting("replica"):
            self._fit_context(await peers.wait_for_context_length())
        if self._output.finished:
            return self._on_tokens()
        self._attempt_tokens = 0
        tokens = prompt.tokens + self._output.tokens
        self._attempt = Attempt(
            ready=peers.ready,
            start=self._start_message(tokens),
            items=prompt.items,
            prefix=self._prefix_of(tokens),
            local_prefill_tokens=self._pipeline.local_prefill_tokens,
            peer_cost=self._pipeline.peer_read_cost.per_token,
        )
        try:
            while self._attempt.state is not State.CLOSED:
                await self._wait_in_state()
            if self._crash:
                raise self._crash
        finally:
            self._record_unfinished_prefills()
            self._attempt.close()
            self._send_commands()

    def _record_unfinished_prefills(self) -> None:
        """A request that ends before its first token still shows where it waited."""
        for call, lm_call in self._calls.items():
            if call.prefill_tokens:
                self._ctx.timeline.add("prefill", lm_call.replica, lm_call.opened, 0, 0.0)

    async def _wait_in_state(self) -> None:
        """Does the waiting that the attempt's present state calls for."""
        attempt = self._attempt
        match attempt.state:
            case State.ROUTING_PREFILL | State.ROUTING_DECODE:
                pool = "decode" if attempt.state is State.ROUTING_DECODE else "prefill or decode"
                with self._ctx.timeline.waiting("replica"):
                    await self._pipeline.peers.wait_for(pool, attempt.candidates)
                attempt.route()
            case State.SENDING_ADAPTER:
                await attempt.failure.peer.send_adapter("lm", self._ctx.adapter.parts["lm"])
                attempt.on_adapter_sent()
            case State.FAILED:
                raise PeerError(**vars(attempt.failure))
            case _:
                self._state_changed.clear()
                await self._state_changed.wait()
        self._send_commands()

    def _send_commands(self) -> None:
        """Follows every input to the attempt."""
        sessions = self._pipeline.sessions
        while self._attempt.commands:
            call, command = self._attempt.commands.popleft()
            if command.HasField("start"):
                session = sessions.get(call.peer) or LmSession(call.peer, sessions)
                self._calls[call] = session.open(call, self, confirm=self._retries.strikes > 0)
            lm_call = self._calls.pop(call, None) if command.close else self._calls[call]
            if lm_call:  # A call whose session failed to open has nothing to close.
                lm_call.send(command)
        self._state_changed.set()

    def _fit_context(self, context_length: int) -> None:
        """Each replica fits its context to its memory, so a later attempt may have less room."""
        length = len(self._job.prompt.tokens)
        if length >= context_length and not self._output.tokens:
            what = f"a prompt of {length} tokens and an answer of 1"
            raise too_long(what, context_length, prompt_tokens=length)
        self._output.fit(context_length - length)

    def _prefix_of(self, tokens: Sequence[int]) -> Prefix:
        hashes = self._block_hasher.of(tokens)[: len(tokens) // BLOCK_TOKENS]
        return self._pipeline.peers.caches.prefix(hashes)

    def _computed_tokens(self) -> list[int]:
        """The tokens that have KV, once there is an answer: all but its last."""
        return self._job.prompt.tokens + self._output.tokens[:-1]

    def _start_message(self, tokens: Sequence[int]) -> lm_pb2.Start:
        job = self._job
        output = self._output
        params = job.sampling_params
        if params.prompt_logprobs is not None and (output.tokens or not job.leads):
            params = replace(params, prompt_logprobs=None)  # The client has them already.
        return lm_pb2.Start(
            compatibility_id=self._pipeline.peers.compatibility_id,
            tokens=tokens,
            items=map(item_message, job.prompt.items),
            sampling_params=sampling_params_message(params),
            max_length=len(job.prompt.tokens) + max(1, output.max_tokens),
            stop_tokens=output.stop_tokens,
            share=share_message(self._ctx.share),
            salt=self._ctx.prefix_salt,
            grammar=job.grammar,
            prediction=job.prediction,
            page_texts=job.page_texts,
            adapter=self._ctx.adapter.digest_of("lm"),
        )

    def on_work(self, lm_call: LmCall, seconds: float) -> None:
        self._ctx.result.charge(lm_call.pool, seconds)

    def on_event(self, lm_call: LmCall, event: lm_pb2.LmEvent) -> None:
        call = lm_call.call
        match event.WhichOneof("kind"):
            case "need":  # It may come at any time, since a preemption repeats the prefill.
                need = event.need
                self._needed_units.update(need.mm_hashes)
                # This task outlives a failed call, so that the encodings go on for the next one.
                self._spawn(self._embeddings.ensure(need.mm_hashes, need.again, lm_call.send_ready))
                return
            case "drafts":
                return self._record_drafts(event.drafts)
            case "tokens":
                if call.prefill_tokens:
                    self._record_prefill(lm_call, event.tokens)
                for token in event.tokens.tokens:
                    self.on_token(lm_call, token)
                if not call.prefill_tokens:
                    return
            case "handoff":
                lm_call.keep_renewing_lease(event.handoff.lease_seconds)
                if event.handoff.moved:
                    self._begin_move()
            case "pulled":
                pulled = event.pulled
                self._ctx.timeline.add(
                    "transfer", lm_call.replica, lm_call.opened, pulled.tokens, pulled.seconds
                )
            case "error":
                return self._on_call_error(call, event.error)
        self._attempt.on_event(call, event)
        self._send_commands()

    def _on_call_error(self, call: Call[Peer], error: lm_pb2.CallError) -> None:
        code = StatusCode[error.code]
        if code is StatusCode.UNAVAILABLE:
            call.peer.mark_unreachable()
        elif code is StatusCode.ABORTED and self._attempt.state is State.GENERATING:
            # The replica has preempted it, and may not have reported its newest blocks yet.
            call.peer.cache.expect(self._prefix_of(self._computed_tokens()), POOL)
        self._attempt.on_failure(call, PeerError(call.peer, code, error.cause))
        self._send_commands()

    def on_draining(self, lm_call: LmCall) -> None:
        self._attempt.move(lm_call.call, len(self._job.prompt.tokens) + len(self._output.tokens))
        self._send_commands()

    def _begin_move(self) -> None:
        tokens = self._computed_tokens()
        last_token = self._output.tokens[-1]
        self._attempt.on_moved(self._start_message(tokens), self._prefix_of(tokens), last_token)
        self._pipeline.metrics.moves.inc()

    def on_error(self, lm_call: LmCall, error: Exception) -> None:
        if isinstance(error, PeerError):
            self._attempt.on_failure(lm_call.call, error)
        else:
            self._crash = error
            self._attempt.close()
        self._send_commands()

    def on_token(self, lm_call: LmCall, token: SampledToken | lm_pb2.SampledToken) -> None:
        output = self._output
        if output.finished:  # A stop string has ended it, in the midst of a message.
            return
        output.add(token)
        metrics = self._pipeline.metrics
        result = self._ctx.result
        now = time.monotonic()
        if output.max_tokens:
            self._usage.completion_tokens += 1
            metrics.generated_tokens.inc()
        if self._attempt_tokens:
            last = self._last_token_time
            if not result.background:
                metrics.token_seconds.observe(now - last)
            start = max(last, lm_call.opened)  # The request may have waited for this replica.
            self._ctx.timeline.add("decode", lm_call.replica, start, 1, now - start, now)
        else:
            result.first_token_at = result.first_token_at or now
            self._retries.note_progress()
        self._last_token_time = now
        result.last_token_at = now
        self._attempt_tokens += 1
        if self._attempt_tokens == PROBATION_TOKENS:
            self._retries.clear_strikes()
        if output.finished:
            prefix = self._prefix_of(self._computed_tokens())
            self._attempt.on_last_token(prefix, freed=not output.stopped_by_gateway)
            self._send_commands()
        self._on_tokens()

    def _record_drafts(self, drafts: lm_pb2.Drafts) -> None:
        counter = self._pipeline.metrics.draft_tokens
        counter.labels(drafts.drafter, "accepted").inc(drafts.accepted)
        counter.labels(drafts.drafter, "rejected").inc(drafts.rejected)
        self._usage.accepted_draft_tokens += drafts.accepted
        self._usage.rejected_draft_tokens += drafts.rejected
        if drafts.drafter == "prediction":
            self._usage.accepted_prediction_tokens += drafts.accepted
            self._usage.rejected_prediction_tokens += drafts.rejected

    def _record_prefill(self, lm_call: LmCall, message: lm_pb2.Tokens) -> None:
        job = self._job
        metrics = self._pipeline.metrics
        timeline = self._ctx.timeline
        computed = lm_call.call.prefill_tokens - message.cached_tokens
        timeline.add("prefill", lm_call.replica, lm_call.opened, computed, message.prefill_seconds)
        timeline.add_wait("lm", message.queue_seconds)
        self._ctx.until_prefill.close()
        self._pipeline.peer_read_cost.record(lm_call.call.offered, message.cached_tokens)
        # A resume or a later choice finds the request's own work in the cache, which is no hit.
        if self._output.tokens or not job.leads:
            return
        is_first = not self._usage.completion_tokens and not self._ctx.result.first_token_at
        if is_first and not self._ctx.share.background:
            metrics.first_token_seconds.observe(time.monotonic() - timeline.arrived)
        metrics.prompt_tokens.inc(len(job.prompt.tokens))
        if job.first_pass:
            self._record_cached_tokens(message)
            units = sum(len(item.units) for item in job.prompt.items)
            metrics.reused_units.labels("lm").inc(units - len(self._needed_units))
        if job.on_prefill:
            job.on_prefill(message)

    def _record_cached_tokens(self, message: lm_pb2.Tokens) -> None:
        metrics = self._pipeline.metrics
        self._usage.cached_tokens += message.cached_tokens
        metrics.cached_tokens.inc(message.cached_tokens)
        in_pool = message.cached_tokens
        for tier, name in TIER_FIELDS.items():
            if tokens := min(in_pool, getattr(message.restored, tier)):
                setattr(self._usage, name, getattr(self._usage, name) + tokens)
                metrics.tier_tokens.labels(tier).inc(tokens)
                in_pool -= tokens
        metrics.tier_tokens.labels("pool").inc(in_pool)
