"""The LM service: puts the engine behind gRPC."""

import asyncio
import contextlib
import logging

import grpc
from grpc import StatusCode

from triptych.connectors.ec.reader import EmbeddingReader
from triptych.connectors.kv.consumer import KvConsumer
from triptych.connectors.kv.producer import KvProducer
from triptych.connectors.transports.selection import Transports
from triptych.protos.internal import kv_pb2, kv_pb2_grpc, lm_pb2, lm_pb2_grpc
from triptych.protos.v1.admin_pb2 import LmLoad, ReplicaStatus
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.request import MediaItem
from triptych.runners.interface.runner import Runner
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Role
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.engine import Events
from triptych.services.lm.engine_thread import EngineThread
from triptych.services.lm.scheduler import Scheduler, SchedulerConfig
from triptych.services.lm.sequence import Request, Sequence
from triptych.services.lm.session import GatewaySession
from triptych.services.lm.speculation.speculator import Speculator
from triptych.services.lm.stream import LmStream, StreamShared, send_error
from triptych.services.lm_protocol.wire import read_item, read_sampling_params, read_share
from triptych.services.runtime.adapter_cache import AdapterCache
from triptych.services.runtime.logs import fields
from triptych.services.runtime.measurements import Measurements
from triptych.services.runtime.server import GrpcContext, service_names
from triptych.services.runtime.service import Service
from triptych.services.tokenizer.grammars import GrammarCompiler

log = logging.getLogger(__name__)


class LmService(lm_pb2_grpc.LmServicer, Service):
    """On a prefill or a decode replica it plays both roles, as each call asks. The role only tells
    gateways what to send, so it can switch at any time, whatever they believe and have there."""

    def __init__(
        self,
        settings: Settings,
        family: DecoderFamily,
        runner: Runner,
        embeddings: EmbeddingReader,
        encoder_cache_tokens: int,
        replica: ReplicaStatus,
        transports: Transports,
        adapters: AdapterCache,
    ) -> None:
        self.runner = runner
        config = SchedulerConfig(
            runner.max_sequences, runner.prefill_tokens, runner.prefill_tokens_beside_decodes
        )
        cache = CacheManager(runner.kv_cache, encoder_cache_tokens)
        costs = runner.measure_draft_costs()
        self.scheduler = Scheduler(config, cache, Speculator(costs) if costs else None)
        self._producer: KvProducer | None = None
        self._consumer: KvConsumer | None = None
        if replica.role != Role.LM:
            self._producer = KvProducer(runner.page_pools(), transports, settings.lease_seconds)
            self._consumer = KvConsumer(runner.page_pools(), transports)
            if replica.role == Role.PREFILL:
                self._producer.export()
        self.embeddings = embeddings
        self._compatibility_id = replica.compatibility_id
        self._logs = settings.log_requests
        self._grammars = GrammarCompiler(family.checkpoint, family.decoder.vocab_size)
        self.adapters = adapters
        adapters.loaders["lm"] = runner
        self._streams: dict[Sequence, LmStream] = {}
        self._adapter_uses: dict[Sequence, contextlib.ExitStack] = {}
        self._sessions: set[GatewaySession] = set()

    async def start(self, server: grpc.aio.Server) -> list[str]:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        self._thread = EngineThread(
            self.runner, self.scheduler, lambda news: call_soon(self._deliver, news)
        )
        self.engine = self._thread.engine
        self._shared = StreamShared(
            engine=self.engine,
            embeddings=self.embeddings,
            grammars=self._grammars,
            producer=self._producer,
            consumer=self._consumer,
            on_freed=self._forget,
        )
        lm_pb2_grpc.add_LmServicer_to_server(self, server)
        if self._producer:
            kv_pb2_grpc.add_KvServicer_to_server(self._producer, server)
        return service_names(lm_pb2, kv_pb2) if self._producer else service_names(lm_pb2)

    def load(self) -> LmLoad:
        """The figures are read off the engine's thread, so they may be a step apart."""
        scheduler = self.scheduler
        stats = self.engine.stats
        return LmLoad(
            requests_running=len(scheduler.running),
            requests_waiting=len(scheduler.waiting),
            requests_decoding=scheduler.decoding,
            prefill_tokens_queued=scheduler.queued_tokens,
            token_seconds=stats.token_seconds if scheduler.decoding else 0,
            busy_seconds=stats.prefill_seconds,
            preemptions=scheduler.preemptions,
            kv_blocks=scheduler.cache.blocks.capacity,
            kv_blocks_used=scheduler.cache.blocks.used,
            kv_blocks_cached=scheduler.cache.blocks.cached,
            kv_leases=len(self._producer.leases) if self._producer else 0,
            encoder_cache_tokens=scheduler.cache.encoder_cache.size,
            context_length=self.runner.context_length,
            threads=self.runner.threads,
        )

    def measure(self, into: Measurements) -> None:
        into.lm_steps = self.engine.stats.times.samples()
        into.lm_limits = (
            self.runner.kv_cache.blocks,
            self.runner.max_sequences,
            self.runner.prefill_tokens,
            self.runner.prefill_tokens_beside_decodes,
        )

    def step_seconds(self) -> float:
        return self._thread.clock.seconds

    def begin_drain(self) -> None:
        for session in self._sessions:
            session.drain()

    def busy(self) -> bool:
        return bool(self._streams)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.close)
        if self._consumer:
            await self._consumer.close()
        await self.embeddings.close()
        self._grammars.close()

    def _deliver(self, events: Events) -> None:
        for sequence, event in events:
            if stream := self._streams.get(sequence):
                stream.handle(event)

    async def Session(self, _: object, context: GrpcContext) -> None:  # type: ignore[override]
        session = GatewaySession(context)
        self._sessions.add(session)
        try:
            await session.run(self._start)
        finally:
            self._sessions.remove(session)

    def _start(self, session: GatewaySession, call: int, start: lm_pb2.Start) -> None:
        items = tuple(map(read_item, start.items))
        if refusal := self._refusal(start, items):
            return send_error(session, call, *refusal)
        with contextlib.ExitStack() as use:
            adapter = None
            if start.adapter:
                adapter = use.enter_context(self.adapters.using(start.adapter))
            sequence = Sequence(list(start.tokens), self._request(start, items, adapter))
            unsupported = self.runner.unsupported_output(sequence.sampling_params)
            if sequence.wants_prompt_outputs and unsupported:
                return send_error(session, call, StatusCode.OUT_OF_RANGE, unsupported)
            self._adapter_uses[sequence] = use.pop_all()
        stream = LmStream(self._shared, session, call, sequence, start)
        session.calls[call] = stream
        self._streams[sequence] = stream
        stream.submit(start.grammar)

    def _request(
        self, start: lm_pb2.Start, items: tuple[MediaItem, ...], adapter: object
    ) -> Request:
        has_ticket = start.HasField("ticket")
        is_local = self._consumer and start.max_local_prefill and not has_ticket
        return Request(
            sampling_params=read_sampling_params(start.sampling_params),
            max_length=start.max_length,
            items=items,
            stop_tokens=frozenset(start.stop_tokens),
            is_kv_producer=bool(self._producer) and not has_ticket and not is_local,
            is_kv_consumer=has_ticket,
            max_local_prefill=start.max_local_prefill if is_local else None,
            share=read_share(start.share),
            salt=start.salt,
            adapter=adapter,
            prediction=tuple(start.prediction),
        )

    def _forget(self, stream: LmStream) -> None:
        sequence = stream.sequence
        del self._streams[sequence]
        self._adapter_uses.pop(sequence).close()
        if self._logs:
            counts = {"tokens": sequence.prompt_length, "generated": sequence.num_generated_tokens}
            request_id = sequence.request.share.request_id
            log.info("Stream ended.", extra=fields(request_id=request_id, **counts))

    def _refusal(
        self, start: lm_pb2.Start, items: tuple[MediaItem, ...]
    ) -> tuple[StatusCode, str] | None:
        if start.compatibility_id != self._compatibility_id:
            return StatusCode.UNAVAILABLE, f"its compatibility id is {self._compatibility_id}"
        # These would leave the scheduler waiting for ever.
        length = len(start.tokens) + (1 if start.HasField("ticket") else 0)
        context = self.runner.context_length
        if not start.tokens or not length < start.max_length <= context:
            cause = f"cannot grow {length} tokens to {start.max_length} in a context of {context}"
            return StatusCode.INVALID_ARGUMENT, cause
        if any(not u.start < min(u.end, length) for item in items for u in item.units):
            return StatusCode.INVALID_ARGUMENT, "a unit lies outside the prompt"
        if start.HasField("ticket") and not self._consumer:
            return StatusCode.INVALID_ARGUMENT, "an lm replica takes no ticket"
        if reason := self.runner.unsupported_reason(length, items, bool(start.adapter)):
            return StatusCode.OUT_OF_RANGE, reason
        if self.adapters.lacks(start.adapter):
            return StatusCode.NOT_FOUND, "it lacks the adapter"
        return None
