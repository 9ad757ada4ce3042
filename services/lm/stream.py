"""One request's conversation with its gateway."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from triptych.connectors import codec
from triptych.connectors.ec import EcConnector
from triptych.connectors.kv.leases import KvLeases, Lease
from triptych.connectors.kv.puller import KvLostError, KvPuller
from triptych.protos.internal import kv_pb2, lm_pb2
from triptych.runners.interface.request import Unit
from triptych.runners.interface.runner import RequestStates
from triptych.services.lm import events
from triptych.services.lm.engine import Engine
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.wire import token_message
from triptych.services.runtime.server import GrpcContext

log = logging.getLogger(__name__)

MAX_MISSES = 3  # For one unit. After the first, it comes through the gateway.


@dataclass(frozen=True)
class StreamShared:
    """What all of a replica's streams share."""

    engine: Engine
    state: RequestStates
    ec: EcConnector
    leases: KvLeases
    puller: KvPuller


class LmStream:
    """Relays one sequence's events to its gateway, and fetches its embeddings and KV.

    Only `run` writes to the gateway. Side tasks and the engine post to the inbox.
    """

    def __init__(self, shared: StreamShared, sequence: Sequence, ticket: kv_pb2.KvTicket) -> None:
        self._shared, self._sequence, self._ticket = shared, sequence, ticket
        # Bounded by the request's own length, so a slow reader never holds up the engine.
        self.inbox: asyncio.Queue[events.Event | lm_pb2.LmEvent] = asyncio.Queue()
        self._needed: dict[bytes, Unit] = {}
        self._misses: Counter[bytes] = Counter()
        self._lease: Lease | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._held = contextlib.ExitStack()

    async def run(self, context: GrpcContext) -> None:
        with self._held:  # Unwinds backwards: a lease ends before its blocks are freed.
            self._shared.engine.add(self._sequence)
            self._held.callback(self._shared.engine.remove, self._sequence)
            self._held.callback(self._cancel_tasks)
            self._spawn(self._read_commands(context))
            tokens: list[lm_pb2.SampledToken] = []
            while True:
                event = await self.inbox.get()
                last = isinstance(event, events.NewToken) and event.last
                if isinstance(event, events.NewToken):
                    tokens.append(token_message(event.sampled))
                    if not last and not self.inbox.empty():
                        continue  # We are behind, so the next token shares this frame.
                if tokens:
                    frame = lm_pb2.Tokens(tokens=tokens, cached_tokens=self._sequence.cached_tokens)
                    await context.write(lm_pb2.LmEvent(tokens=frame))
                    tokens = []
                if last:
                    return
                await self._handle(event, context)

    async def _handle(self, event: events.Event | lm_pb2.LmEvent, context: GrpcContext) -> None:
        match event:
            case lm_pb2.LmEvent():
                await context.write(event)
            case events.EmbeddingsNeeded(units):
                new = {unit.mm_hash: unit for unit in units if unit.mm_hash not in self._needed}
                self._needed |= new
                if new:
                    await context.write(lm_pb2.LmEvent(need=lm_pb2.Need(mm_hashes=new)))
            case events.BlocksReserved(start):
                self._spawn(self._pull_kv(start))
            case events.PrefillDone():
                await context.write(lm_pb2.LmEvent(handoff=self._lease_blocks()))
            case events.SequenceLost(cause):
                await context.abort(grpc.StatusCode.ABORTED, cause)
            case events.SequenceFailed(cause, by_grammar=True):
                await context.abort(grpc.StatusCode.OUT_OF_RANGE, f"its grammar failed: {cause}")
            case events.SequenceFailed(cause):
                await context.abort(grpc.StatusCode.DATA_LOSS, cause)

    async def _read_commands(self, context: GrpcContext) -> None:
        while (command := await context.read()) is not grpc.aio.EOF:
            if command.renew and self._lease and self._lease.remaining > 0:
                self._lease.renew()
            elif command.ready in self._needed:
                self._spawn(self._pull_embedding(self._needed[command.ready]))
            elif unit := self._needed.get(command.embedding.mm_hash):
                self._take_embedding(unit, command.embedding.entry)

    async def _pull_embedding(self, unit: Unit) -> None:
        self._take_embedding(unit, await self._shared.ec.pull(unit.mm_hash))

    def _take_embedding(self, unit: Unit, entry: bytes | None) -> None:
        key, embedding = unit.mm_hash, None
        if entry:
            try:
                embedding = codec.decode(key, entry).get("embedding")
            except codec.BadEntryError as error:
                log.warning("The store's entry %s is bad: %s.", key.hex(), error)
        if embedding is not None and embedding.shape == self._shared.state.embedding_shape(unit):
            self._needed.pop(key, None)
            self._shared.engine.put_embedding(key, embedding)
            return
        self._misses[key] += 1
        if self._misses[key] > MAX_MISSES:
            cause = f"an embedding was encoded {MAX_MISSES} times and never arrived whole"
            self.inbox.put_nowait(events.SequenceFailed(cause))
        else:
            self.inbox.put_nowait(lm_pb2.LmEvent(need=lm_pb2.Need(mm_hashes=[key], again=True)))

    async def _pull_kv(self, start: int) -> None:
        if start < self._ticket.tokens + self._ticket.state_frames:
            async with contextlib.aclosing(self._shared.puller.pull(self._ticket, start)) as frames:
                async for position, kv in frames:
                    self._shared.engine.put_kv(self._sequence, position, kv)
        self.inbox.put_nowait(lm_pb2.LmEvent(pulled_tokens=self._ticket.tokens - start))
        self._shared.engine.finish_kv_transfer(self._sequence)

    def _lease_blocks(self) -> lm_pb2.Handoff:
        read = partial(self._shared.engine.read_kv, self._sequence)
        frames = self._shared.engine.state_frames(self._sequence)
        grant = self._shared.leases.grant(self._sequence.num_computed_tokens, read, frames)
        lease = self._lease = self._held.enter_context(grant)
        self._spawn(self._watch(lease))
        return lm_pb2.Handoff(ticket=lease.ticket, lease_seconds=lease.seconds)

    async def _watch(self, lease: Lease) -> None:
        while lease.remaining > 0:
            await asyncio.sleep(lease.remaining)
        self.inbox.put_nowait(events.SequenceLost("the lease expired"))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            lost = isinstance(error, KvLostError)
            self.inbox.put_nowait(
                events.SequenceLost(str(error)) if lost else events.SequenceFailed(repr(error))
            )

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
