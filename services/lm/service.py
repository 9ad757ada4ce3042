"""The LM service: puts the engine behind gRPC."""

import asyncio
import logging

import grpc

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import EcConnector
from triptych.connectors.kv.leases import KvLeases
from triptych.connectors.kv.puller import KvPuller
from triptych.protos.internal import kv_pb2, kv_pb2_grpc, lm_pb2, lm_pb2_grpc
from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.runner import Runner
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Role
from triptych.services.lm.cache.block_pool import BlockPool
from triptych.services.lm.cache.encoder_cache import EncoderCache
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.cache.recurrent_state import RecurrentStatePool
from triptych.services.lm.engine import Engine
from triptych.services.lm.events import Event
from triptych.services.lm.scheduler import Scheduler, SchedulerConfig
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.stream import LmStream, StreamShared
from triptych.services.lm.wire import read_item, read_sampling_params
from triptych.services.runtime.adapter_cache import AdapterCache
from triptych.services.runtime.load import Load
from triptych.services.runtime.logs import fields
from triptych.services.runtime.server import GrpcContext, accept_call, service_names
from triptych.services.runtime.service import Service
from triptych.services.tokenizer.grammars import GrammarCompiler

log = logging.getLogger(__name__)


class LmService(lm_pb2_grpc.LmServicer, Service):
    def __init__(
        self,
        settings: Settings,
        family: DecoderFamily,
        runner: Runner,
        ec: EcConnector,
        replica: ReplicaStatus,
        channel_config: ChannelConfig,
        adapters: AdapterCache,
    ) -> None:
        self.runner = runner
        slots = runner.state_slots
        states = RecurrentStatePool(slots, runner.keeps_snapshots) if slots else None
        encoder_cache = EncoderCache(settings.encoder_cache_tokens)
        cache = CacheManager(BlockPool(runner.num_blocks), encoder_cache, states)
        budgets = runner.prefill_tokens, runner.prefill_tokens_beside_decodes
        self.scheduler = Scheduler(SchedulerConfig(runner.max_sequences, *budgets), cache)
        self._leases = KvLeases(replica.address, settings.lease_seconds)
        self._ec, self._role, self._compatibility_id = ec, replica.role, replica.compatibility_id
        self._logs, self._puller = settings.log_requests, KvPuller(channel_config)
        self._grammars = GrammarCompiler(family.checkpoint, family.decoder.vocab_size)
        self.adapters = adapters
        adapters.loaders["lm"] = self.runner.load_lora
        self._streams: dict[Sequence, LmStream] = {}

    async def start(self, server: grpc.aio.Server) -> list[str]:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        engine = Engine(self.runner, self.scheduler, lambda news: call_soon(self._deliver, news))
        self._shared = StreamShared(engine, self.runner.state, self._ec, self._leases, self._puller)
        lm_pb2_grpc.add_LmServicer_to_server(self, server)
        kv_pb2_grpc.add_KvServicer_to_server(self._leases, server)
        return service_names(lm_pb2, kv_pb2)

    def load(self) -> Load:
        """The figures are read off the engine's thread, so they may be a step apart."""
        scheduler, stats = self.scheduler, self._shared.engine.stats
        return Load(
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
            kv_leases=len(self._leases),
            encoder_cache_tokens=scheduler.cache.encoder_cache.size,
            context_length=self.runner.context_length,
            threads=self.runner.threads,
        )

    def step_seconds(self) -> float:
        return self._shared.engine.clock.seconds

    def busy(self) -> bool:
        return bool(self._streams)

    async def close(self) -> None:
        await asyncio.to_thread(self._shared.engine.close)
        await self._shared.puller.close()
        self._grammars.close()

    def _deliver(self, events: list[tuple[Sequence, Event]]) -> None:
        for sequence, event in events:
            if stream := self._streams.get(sequence):
                stream.inbox.put_nowait(event)

    async def Generate(self, _: object, context: GrpcContext) -> None:  # type: ignore[override]
        start = getattr(await context.read(), "start", lm_pb2.Start())
        await accept_call(context, start.compatibility_id, self._compatibility_id)
        if fault := self._invalid_reason(start):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        items = tuple(map(read_item, start.items))
        if cause := self.runner.unsupported_reason(len(start.tokens), items, bool(start.adapter)):
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, cause)
        adapter, matcher = await self.adapters.get(start.adapter, context), None
        if start.grammar:
            try:
                matcher = await self._grammars.start_async(
                    start.grammar, start.tokens, start.sampling_params.answer_start
                )
            except GrammarError as error:
                await context.abort(grpc.StatusCode.OUT_OF_RANGE, f"its grammar failed: {error}")
        sequence = Sequence(
            list(start.tokens),
            items,
            read_sampling_params(start.sampling_params),
            start.max_length,
            frozenset(start.stop_tokens),
            is_kv_producer=self._role == Role.PREFILL,
            is_kv_consumer=self._role == Role.DECODE,
            priority=start.priority,
            salt=start.salt,
            grammar_matcher=matcher,
            adapter=adapter,
            cross_blocks=self.runner.state.cross_blocks(items),
        )
        stream = self._streams[sequence] = LmStream(self._shared, sequence, start.ticket)
        try:
            await stream.run(context)
        finally:
            del self._streams[sequence]
            if self._logs:
                facts = {"tokens": len(start.tokens), "generated": sequence.num_generated_tokens}
                log.info("Stream ended.", extra=fields(request_id=start.request_id, **facts))

    def _invalid_reason(self, start: lm_pb2.Start) -> str | None:
        """Why a request would leave the scheduler waiting forever, if it would."""
        length, context = len(start.tokens), self.runner.context_length
        if not 0 < length < start.max_length <= context:
            return f"cannot grow {length} tokens to {start.max_length} in a context of {context}"
        if any(not u.start < min(u.end, length) for item in start.items for u in item.units):
            return "a unit lies outside the prompt"
        if self._role == Role.DECODE and start.ticket.tokens != length - 1:
            return "a decode replica needs a ticket for all tokens but the last"
        return None
