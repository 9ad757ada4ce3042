"""Leads simulated requests through encoders, prefill and decode, as a gateway does."""

import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    MediaItem,
    SamplingParams,
    Unit,
    blocks_for,
)
from triptych.services.config.topology import Role
from triptych.services.gateway.routing import policy
from triptych.services.lm import events
from triptych.services.lm.sequence import Sequence
from triptych.services.planning.layout import LOCAL_PREFILL_TOKENS, Layout
from triptych.services.planning.simulation.clock import Clock, SharedDevice
from triptych.services.planning.simulation.replicas import (
    TOKEN,
    QueuedUnit,
    SimulatedEncoder,
    SimulatedLm,
)
from triptych.services.planning.traffic import RequestShape

GREEDY = SamplingParams()


@dataclass(eq=False)
class SimulatedRequest:
    shape: RequestShape
    arrived: float
    skips: Collection[Role]  # The pools that it passes in no time, and without loading them.
    # When its last unit was encoded, and its first and last tokens came. 0 until then.
    encoded_at: float = 0.0
    first_token_at: float = 0.0
    ended_at: float = 0.0
    is_local: bool = False  # Whether a decode replica prefills it.
    tokens: list[int] = field(default_factory=list)
    items: tuple[MediaItem, ...] = ()
    hashes: list[bytes] = field(default_factory=list)  # Of its answer's blocks too.
    is_encoded: dict[bytes, bool] = field(default_factory=dict)  # The units that were asked for.
    calls: list["_Call"] = field(default_factory=list)

    @property
    def prompt_hashes(self) -> list[bytes]:
        return self.hashes[: len(self.tokens) // BLOCK_TOKENS]


class _Sequence(Sequence):
    """Its blocks have names in place of hashes, which would take a fifth of a simulation's time."""

    names: list[bytes]

    @property
    def block_hashes(self) -> list[bytes]:
        return self.names


@dataclass(eq=False)
class _Call:
    request: SimulatedRequest
    replica: SimulatedLm
    sequence: Sequence
    prefill_tokens: int
    kv_blocks: int


class SimulatedCluster:
    """Its pools can change as it runs. A replica that is taken out finishes its work."""

    def __init__(self, layout: Layout) -> None:
        self.clock, self._layout = Clock(), layout
        self.pools: dict[Role, list[Any]] = {role: [] for role in Role}
        self.waiting_units: deque[QueuedUnit] = deque()
        self.calls: dict[Sequence, _Call] = {}
        self._numbers = itertools.count(1)
        self._first = first = layout.nodes[layout.prefills]
        self._machine = SharedDevice(self.clock, first.sharing) if layout.one_machine else None
        link = 8 * first.lm.kv_token_bytes / layout.link_gbps / 1e9
        self._link_token_seconds = 0 if layout.one_machine else link
        for role, size in layout.sizes.items():
            for _ in range(size):
                self.add_replica(role)

    def add_replica(self, role: Role) -> None:
        node = self._layout.nodes[role]
        device = self._machine or SharedDevice(self.clock, node.sharing)
        if role is not Role.ENCODER:
            self.pools[role].append(SimulatedLm(node.lm.costs, device, self._on_event))
        if role is self._layout.encodes and node.encoder:
            self.pools[Role.ENCODER].append(SimulatedEncoder(node.encoder.costs, device))
            self._dispatch()

    def submit(self, shape: RequestShape, skips: Collection[Role] = ()) -> SimulatedRequest:
        request = SimulatedRequest(shape, self.clock.now, skips)
        delay = shape.prepare_seconds or self._first.request_seconds
        self.clock.after(delay, partial(self._start, request))
        return request

    def _write_prompt(self, request: SimulatedRequest) -> None:
        """All prompts begin alike for as long as they are to be cached. New units come next."""
        shape, number = request.shape, next(self._numbers)
        cached, new = shape.cached_tokens, shape.prompt_tokens - shape.cached_tokens
        request.tokens = [TOKEN.id] * shape.prompt_tokens
        encoder = self._layout.nodes[self._layout.encodes].encoder
        if encoder and shape.new_units and self._layout.encodes not in request.skips:
            rows = shape.unit_rows or round(encoder.costs.typical_rows)
            span = min(rows, (new - 1) / shape.new_units)  # Cross-attention has fewer tokens.
            starts = (cached + int(index * span) for index in range(shape.new_units))
            units = tuple(
                Unit(b"%d/%d" % (number, index), start, start + max(1, int(span)), rows)
                for index, start in enumerate(starts)
            )
            request.items = (MediaItem(units),)
        shared, blocks = cached // BLOCK_TOKENS, blocks_for(self._max_length(request))
        request.hashes = [b"%d/%d" % (number * (i >= shared), i) for i in range(blocks)]

    def _start(self, request: SimulatedRequest, may_be_local: bool = True) -> None:
        if not request.tokens:
            self._write_prompt(request)
        layout, shape, hashes = self._layout, request.shape, request.prompt_hashes
        if may_be_local and not shape.new_units and (decoders := self.pools[Role.DECODE]):
            most = LOCAL_PREFILL_TOKENS
            if Role.DECODE in request.skips:
                if shape.prompt_tokens - shape.cached_tokens <= most:
                    return
            elif peer := policy.pick_for_local_prefill(
                decoders, hashes, len(request.tokens), request.items, most
            ):
                request.is_local = True
                return self._open(request, peer, max_local_prefill=most)
        request.is_local = False
        if layout.prefills not in request.skips:
            peer = policy.pick_lm(self.pools[layout.prefills], hashes, 1)
            return self._open(request, peer, is_kv_producer=layout.prefills is Role.PREFILL)
        for item in request.items:
            self._encode(request, item.units)
        self._hand_off(request)

    def _hand_off(self, request: SimulatedRequest) -> None:
        if self.pools[Role.DECODE] and Role.DECODE not in request.skips:
            peer = policy.pick_lm(
                self.pools[Role.DECODE], request.prompt_hashes, policy.TRANSFER_COST
            )
            if len(request.tokens) + 1 < self._max_length(request):
                return self._open(request, peer, is_kv_consumer=True)
        self._close_all(request)

    def _max_length(self, request: SimulatedRequest) -> int:
        return request.shape.prompt_tokens + request.shape.answer_tokens

    def _open(self, request: SimulatedRequest, replica: SimulatedLm, **kind: Any) -> None:
        tokens, hashes = request.tokens, request.prompt_hashes
        sequence = _Sequence(tokens[:], request.items, GREEDY, self._max_length(request), **kind)
        sequence.names = request.hashes
        blocks = blocks_for(len(tokens)) - replica.cached_blocks(hashes)
        call = _Call(
            request, replica, sequence, len(tokens) * (not sequence.is_kv_consumer), blocks
        )
        replica.remember_prefix(hashes)
        replica.streams += 1
        replica.prefill_tokens += call.prefill_tokens
        replica.kv_blocks += blocks
        self.calls[sequence] = call
        request.calls.append(call)
        replica.command(partial(replica.scheduler.add, sequence))

    def _close(self, call: _Call) -> None:
        replica = call.replica
        replica.streams -= 1
        replica.prefill_tokens -= call.prefill_tokens
        replica.kv_blocks -= call.kv_blocks
        del self.calls[call.sequence]
        call.request.calls.remove(call)
        replica.command(partial(replica.scheduler.remove, call.sequence))

    def _close_all(self, request: SimulatedRequest) -> None:
        while request.calls:
            self._close(request.calls[0])

    def _on_event(self, replica: SimulatedLm, sequence: Sequence, event: events.Event) -> None:
        if not (call := self.calls.get(sequence)):
            return
        request, now = call.request, self.clock.now
        match event:
            case events.EmbeddingsExpected(units) | events.EmbeddingsNeeded(units):
                self._encode(request, units)
            case events.NewToken():
                request.first_token_at = request.first_token_at or now
                replica.prefill_tokens -= call.prefill_tokens
                call.prefill_tokens = 0
                if event.last:
                    request.ended_at = now
                    self._close_all(request)
                    request.tokens, request.hashes = [], []
            case events.PagesComputed(complete=True):
                self._hand_off(request)
            case events.PagesReserved():
                self.clock.after(self._transfer_seconds(call), partial(self._end_transfer, call))
            case events.PrefillRefused() | events.SequenceLost():
                if len(sequence.tokens) > len(request.tokens):  # It resumes with its answer so far.
                    request.tokens = sequence.tokens[:]
                self._close_all(request)
                self.clock.after(0, partial(self._start, request, False))

    def _transfer_seconds(self, call: _Call) -> float:
        """What is left to move once prefill ends: its last chunk, or more on a slow link."""
        costs, tokens = self._first.lm.costs, call.sequence.remaining
        overlap = costs.prefill_seconds(max(1, tokens), 0)
        last_chunk = min(tokens, costs.prefill_tokens) * self._link_token_seconds
        left = max(last_chunk, tokens * self._link_token_seconds - overlap)
        return float(left) + self._first.request_seconds

    def _end_transfer(self, call: _Call) -> None:
        if len(call.request.calls) > 1:
            self._close(call.request.calls[0])
        scheduler = call.replica.scheduler
        call.replica.command(partial(scheduler.finish_kv_transfer, call.sequence, TOKEN.id))

    def _encode(self, request: SimulatedRequest, units: Collection[Unit]) -> None:
        for unit in units:
            if unit.mm_hash not in request.is_encoded:
                request.is_encoded[unit.mm_hash] = False
                self.waiting_units.append((unit.rows, partial(self._on_encoded, request, unit)))
            elif request.is_encoded[unit.mm_hash]:
                self._give_embedding(request, unit)
        self._dispatch()

    def _dispatch(self) -> None:
        waiting = self.waiting_units
        for encoder, index in policy.assign_units(self.pools[Role.ENCODER], len(waiting)):
            unit = waiting[index]
            del waiting[index]
            encoder.encode(unit)

    def _on_encoded(self, request: SimulatedRequest, unit: Unit) -> None:
        request.is_encoded[unit.mm_hash] = True
        request.encoded_at = self.clock.now
        self._give_embedding(request, unit)
        self._dispatch()

    def _give_embedding(self, request: SimulatedRequest, unit: Unit) -> None:
        for call in request.calls[:1]:
            cache = call.replica.scheduler.cache.encoder_cache
            call.replica.command(partial(cache.put, unit.mm_hash, True))
