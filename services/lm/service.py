"""Puts the engine behind gRPC."""

import asyncio
import logging

import grpc

from triptych.connectors.channels import Transport
from triptych.connectors.ec import EcConnector
from triptych.connectors.kv.leases import KvLeases
from triptych.connectors.kv.puller import KvPuller
from triptych.protos.internal import kv_pb2, kv_pb2_grpc, lm_pb2, lm_pb2_grpc
from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.runners.errors import GrammarError
from triptych.runners.models.family import Generator
from triptych.runners.runner import Runner
from triptych.services.adapter_cache import AdapterCache
from triptych.services.grammars import Grammars
from triptych.services.hosting import Context, Service, accept
from triptych.services.lm.block_pool import BlockPool
from triptych.services.lm.encoder_cache import EncoderCache
from triptych.services.lm.engine import Engine
from triptych.services.lm.scheduler import Budget, Scheduler
from triptych.services.lm.sequence import Event, Sequence
from triptych.services.lm.slots import Snapshots
from triptych.services.lm.stream import LmStream, Parts
from triptych.services.lm.wire import read_draw, read_item
from triptych.services.logs import fields
from triptych.services.settings import Settings
from triptych.services.topology import Role

log = logging.getLogger(__name__)


class LmService(lm_pb2_grpc.LmServicer, Service):
    def __init__(
        self,
        settings: Settings,
        family: Generator,
        runner: Runner,
        sequences: int,
        ec: EcConnector,
        replica: ReplicaStatus,
        transport: Transport,
        adapters: AdapterCache,
    ) -> None:
        self.runner = runner
        budget = Budget(sequences, runner.prefill_tokens, runner.prefill_tokens_beside_decodes)
        media = EncoderCache(settings.encoder_cache_tokens)
        slots = Snapshots(runner.slots, runner.keeps_snapshots) if runner.slots else None
        self.scheduler = Scheduler(BlockPool(runner.blocks), media, budget, slots)
        self._leases = KvLeases(replica.address, settings.lease_seconds)
        self._ec, self._role, self._compatibility_id = ec, replica.role, replica.compatibility_id
        self._logs, self._puller = settings.log_requests, KvPuller(transport)
        self._grammars, self.adapters = (
            Grammars(family.checkpoint, family.decoder.vocabulary),
            adapters,
        )
        adapters.loaders["lm"] = self.runner.adapt
        self._streams: dict[Sequence, LmStream] = {}

    async def start(self, server: grpc.aio.Server) -> list[str]:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        engine = Engine(self.runner, self.scheduler, lambda news: call_soon(self._deliver, news))
        self._parts = Parts(engine, self.runner.state, self._ec, self._leases, self._puller)
        lm_pb2_grpc.add_LmServicer_to_server(self, server)
        kv_pb2_grpc.add_KvServicer_to_server(self._leases, server)
        return [
            lm_pb2.DESCRIPTOR.services_by_name["Lm"].full_name,
            kv_pb2.DESCRIPTOR.services_by_name["Kv"].full_name,
        ]

    def gauges(self) -> dict[str, float]:
        """Read across threads, so each figure is right but they may be a step apart."""
        scheduler, meter = self.scheduler, self._parts.engine.meter
        return {
            "requests_running": len(scheduler.running),
            "requests_waiting": len(scheduler.waiting),
            "requests_decoding": scheduler.decoding,
            "prefill_tokens_queued": scheduler.queued_tokens,
            "token_seconds": meter.token_seconds if scheduler.decoding else 0,
            "busy_seconds": meter.prefill_seconds,
            "preemptions": scheduler.preemptions,
            "kv_blocks": scheduler.blocks.capacity,
            "kv_blocks_used": scheduler.blocks.used,
            "kv_blocks_cached": scheduler.blocks.cached,
            "kv_leases": len(self._leases),
            "encoder_cache_tokens": scheduler.media.size,
            "context_length": self.runner.context_length,
            "threads": self.runner.threads,
        }

    def step_seconds(self) -> float:
        return self._parts.engine.clock.seconds

    def busy(self) -> bool:
        return bool(self._streams)

    async def close(self) -> None:
        await asyncio.to_thread(self._parts.engine.close)
        await self._parts.puller.close()
        self._grammars.close()

    def _deliver(self, events: list[tuple[Sequence, Event]]) -> None:
        for sequence, event in events:
            if stream := self._streams.get(sequence):
                stream.inbox.put_nowait(event)

    async def Generate(self, _: object, context: Context) -> None:  # type: ignore[override]
        start = getattr(await context.read(), "start", lm_pb2.Start())
        await accept(context, start.compatibility_id, self._compatibility_id)
        if fault := self._fault(start):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        items = tuple(map(read_item, start.items))
        if cause := self.runner.objection(len(start.tokens), items, bool(start.adapter)):
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, cause)
        adapter, guide = await self.adapters.get(start.adapter, context), None
        if start.grammar:
            try:
                guide = await self._grammars.guide(
                    start.grammar, start.tokens, start.draw.answer_start
                )
            except GrammarError as error:
                await context.abort(grpc.StatusCode.OUT_OF_RANGE, f"its grammar failed: {error}")
        sequence = Sequence(
            list(start.tokens),
            items,
            read_draw(start.draw),
            start.max_length,
            frozenset(start.stop_tokens),
            hands_off=self._role == Role.PREFILL,
            imports=self._role == Role.DECODE,
            priority=start.priority,
            salt=start.salt,
            guide=guide,
            adapter=adapter,
            cross_blocks=self.runner.state.cross_blocks(items),
        )
        stream = self._streams[sequence] = LmStream(self._parts, sequence, start.ticket)
        try:
            await stream.run(context)
        finally:
            del self._streams[sequence]
            if self._logs:
                facts = {"tokens": len(start.tokens), "generated": sequence.generated}
                log.info("Stream ended.", extra=fields(request_id=start.request_id, **facts))

    def _fault(self, start: lm_pb2.Start) -> str | None:
        """Whatever would leave the scheduler waiting forever."""
        length, context = len(start.tokens), self.runner.context_length
        if not 0 < length < start.max_length <= context:
            return f"cannot grow {length} tokens to {start.max_length} in a context of {context}"
        if any(not u.start < min(u.end, length) for item in start.items for u in item.units):
            return "a unit lies outside the prompt"
        if self._role == Role.DECODE and start.ticket.tokens != length - 1:
            return "a decode replica needs a ticket for all tokens but the last"
        return None
