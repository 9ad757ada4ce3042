"""One request on an LM replica, between its gateway's session and the engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any, Protocol

from grpc import StatusCode

from triptych.connectors.ec import reader
from triptych.connectors.kv.consumer import KvConsumer
from triptych.connectors.kv.interface import KvLostError, PageName
from triptych.connectors.kv.producer import KvProducer, Lease
from triptych.protos.internal import lm_pb2
from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.request import SampledToken, Unit
from triptych.services.lm import events
from triptych.services.lm.engine import Engine
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.session import GatewaySession
from triptych.services.lm.tiers.tiers import KvTiers
from triptych.services.lm_protocol.wire import token_message
from triptych.services.tokenizer.grammars import GrammarCompiler

MAX_MISSES = 3  # For one unit. After the first, it comes through the gateway.


class EngineCommands(Protocol):
    """What a stream asks of an engine. `Engine` explains each command."""

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def put_embedding(self, mm_hash: bytes, embedding: Any) -> None: ...


@dataclass(frozen=True)
class KvAccess:
    """What lets a replica's KV pages leave it, and others' enter."""

    engine: Engine
    producer: KvProducer
    consumer: KvConsumer
    tiers: KvTiers | None  # None without a prefix cache.


@dataclass(frozen=True)
class StreamShared:
    """What all of a replica's streams share."""

    engine: EngineCommands
    embeddings: reader.EmbeddingReader
    embedding_shape: Callable[[Unit], tuple[int, ...]]
    on_freed: Callable[["LmStream"], None]
    grammars: GrammarCompiler | None = None  # None if the engine compiles grammars itself.
    kv: KvAccess | None = None  # None with the vllm engine, and on Neuron.


def send_error(
    session: GatewaySession, call: int, code: StatusCode, cause: str, work_seconds: float = 0.0
) -> None:
    event = session.event(call)
    event.error.CopyFrom(lm_pb2.CallError(code=code.name, cause=cause))
    event.work_seconds = work_seconds


class LmStream:
    """Relays one sequence's events to its gateway, and fetches its embeddings and KV.

    It lives on the event loop, and has tasks only while it waits for something.
    """

    def __init__(
        self,
        shared: StreamShared,
        session: GatewaySession,
        call: int,
        sequence: Sequence,
        start: lm_pb2.Start,
    ) -> None:
        self._shared = shared
        self._session = session
        self._call = call
        self.sequence = sequence
        self._ticket = start.ticket
        self._tiers = shared.kv.tiers if shared.kv else None
        has_holder = start.HasField("holder") and not start.HasField("ticket")
        self._holder = start.holder if has_holder else None  # Until it has been asked.
        self._restoring: asyncio.Task[None] | None = None
        # Units that the gateway was asked for; those of them that it has reported ready; and those
        # that have space in the encoder cache. A unit is pulled once it is ready and has space.
        self._asked = set[bytes]()
        self._ready: dict[bytes, lm_pb2.Ready] = {}
        self._reserved: dict[bytes, Unit] = {}
        self._misses: Counter[bytes] = Counter()
        self._lease: Lease | None = None
        self._first_token: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._reported_seconds = 0.0
        self._submitted = False
        self._closed = False

    def submit(self) -> None:
        """Gives the sequence to the engine, once any grammar is compiled and any holder asked."""
        request = self.sequence.request
        if request.grammar and not request.grammar_matcher and self._shared.grammars:
            self._spawn(self._compile(self._shared.grammars))
        elif self._holder and self._tiers:
            self._spawn(self._ask_holder(self._tiers, self._holder))
        else:
            self._submitted = True
            self._shared.engine.add(self.sequence)

    async def _ask_holder(self, tiers: KvTiers, holder: lm_pb2.PrefixHolder) -> None:
        await tiers.ask_holder(self.sequence, holder)
        self._holder = None
        self.submit()

    async def _compile(self, grammars: GrammarCompiler) -> None:
        sequence = self.sequence
        request = sequence.request
        matcher = await grammars.start_async(
            request.grammar, sequence.tokens, request.sampling_params.answer_start, request.share
        )
        sequence.request = replace(request, grammar_matcher=matcher)
        self.submit()

    def command(self, command: lm_pb2.LmCommand) -> None:
        match command.WhichOneof("kind"):
            case "close":
                self.close()
            case "renew" if self._lease:
                self._lease.renew()
            case "first_token" if not self._first_token.done():
                self._first_token.set_result(command.first_token)
            case "move" if self._shared.kv and self._submitted:
                self._shared.kv.engine.move(self.sequence)
            case "ready":
                self._on_ready(command.ready)

    def _on_ready(self, ready: lm_pb2.Ready) -> None:
        if unit := self._reserved.get(ready.mm_hash):
            self._spawn(self._take_embedding(unit, ready))
        elif ready.entry:  # Nothing bounds the entries that have no space yet, so it is dropped.
            self._asked.discard(ready.mm_hash)
        else:
            self._ready[ready.mm_hash] = ready

    def handle(self, event: events.Event) -> None:
        if self._closed:
            return
        match event:
            case SampledToken():
                self._send_token(event)
            case events.NewToken(token, first, last):
                self._send_token(token, first)
                if last:
                    self.close()
            case events.ChunkComputed():
                self._session.event(self._call).work_seconds = self._take_work_seconds()
            case events.DraftVerified():
                self._session.event(self._call).drafts.CopyFrom(lm_pb2.Drafts(**event._asdict()))
            case events.EmbeddingsExpected(units):
                self._ask_for(units)
            case events.EmbeddingsNeeded(units):
                self._ask_for(units)
                for unit in units:
                    self._reserved[unit.mm_hash] = unit
                    if unit.mm_hash in self._ready:
                        self._spawn(self._take_embedding(unit, self._ready.pop(unit.mm_hash)))
            case events.PagesComputed(pages, complete):
                (self._lease or self._grant_lease()).update(pages, complete)
            case events.Preempted():
                self._end_lease()
            case events.PagesReserved(targets, start):
                self._spawn(self._pull_kv(targets, start))
            case events.PagesWanted(wanted):
                self._restore(wanted)
            case events.PagesUnwanted() if self._restoring:
                self._restoring.cancel()
            case events.PrefillRefused():
                self._fail(StatusCode.FAILED_PRECONDITION, "it lacks too much of the prompt")
            case events.SequenceLost(cause):
                self._fail(StatusCode.ABORTED, cause)
            case events.SequenceRefused(cause):
                self._fail(StatusCode.OUT_OF_RANGE, cause)
            case events.SequenceFailed(cause, by_grammar=True):
                self._fail(StatusCode.OUT_OF_RANGE, f"its grammar failed: {cause}")
            case events.SequenceFailed(cause):
                self._fail(StatusCode.DATA_LOSS, cause)

    def _send_token(self, token: SampledToken, is_first: bool = False) -> None:
        if is_first or self.sequence.request.sampling_params.top_logprobs is not None:
            event = self._session.event(self._call)
            event.work_seconds = self._take_work_seconds()
            message = event.tokens
            message.tokens.append(token_message(token))
            message.cached_tokens = self.sequence.cached_tokens
            if restored := self.sequence.restored_tokens:
                message.restored.CopyFrom(lm_pb2.RestoredTokens(**restored))
            message.prefill_seconds = self.sequence.prefill_seconds
            message.queue_seconds = self.sequence.queue_seconds or 0.0
            if outputs := token.prompt_outputs:
                message.prompt_logprobs.extend(map(token_message, outputs.logprobs))
                message.token_rows.extend(outputs.token_rows)
                message.pooled = bytes(outputs.pooled)
        else:
            self._session.send_token(self._call, token.id, self._take_work_seconds())

    def _take_work_seconds(self) -> float:
        """The sequence's part of the steps' time that the gateway has not been told of."""
        total = self.sequence.work_seconds
        unreported = total - self._reported_seconds
        self._reported_seconds = total
        return unreported

    def _ask_for(self, units: list[Unit]) -> None:
        if new := dict.fromkeys(u.mm_hash for u in units if u.mm_hash not in self._asked):
            self._asked.update(new)
            self._session.event(self._call).need.mm_hashes.extend(new)

    async def _take_embedding(self, unit: Unit, ready: lm_pb2.Ready) -> None:
        """Reads a unit's embedding, and gives it to the engine."""
        key = unit.mm_hash
        if entry := ready.entry:
            embedding = await reader.decode(key, entry)
        else:
            embedding = await self._shared.embeddings.read(key, ready.encoder)
        shape = self._shared.embedding_shape(unit)
        if embedding is not None and embedding.shape == shape:
            self._asked.discard(key)
            self._reserved.pop(key, None)
            self._shared.engine.put_embedding(key, embedding)
            return
        self._misses[key] += 1
        if self._misses[key] > MAX_MISSES:
            cause = f"an embedding was encoded {MAX_MISSES} times and never arrived whole"
            self._fail(StatusCode.DATA_LOSS, cause)
        else:
            self._session.event(self._call).need.CopyFrom(lm_pb2.Need(mm_hashes=[key], again=True))

    def _grant_lease(self) -> Lease:
        def ended(released: bool) -> None:
            if released:
                self.close()
            else:
                self._fail(StatusCode.ABORTED, "the lease expired")

        assert self._shared.kv
        lease = Lease(self._shared.kv.producer, ended)
        self._lease = lease
        is_move = not self.sequence.request.is_kv_producer
        handoff = lm_pb2.Handoff(ticket=lease.ticket, lease_seconds=lease.seconds, moved=is_move)
        self._session.event(self._call).handoff.CopyFrom(handoff)
        return lease

    def _end_lease(self) -> None:
        if self._lease:
            self._lease.end()
            self._lease = None

    async def _pull_kv(self, targets: list[tuple[int, int]], start: int) -> None:
        assert self._shared.kv
        seconds = await self._shared.kv.consumer.pull(self._ticket, targets, start)
        pulled = lm_pb2.Pulled(tokens=self.sequence.remaining, seconds=seconds)
        token = await self._first_token
        self._session.event(self._call).pulled.CopyFrom(pulled)
        self._shared.kv.engine.finish_kv_transfer(self.sequence, token)

    def _restore(self, targets: dict[PageName, int]) -> None:
        kv = self._shared.kv
        assert kv and kv.tiers
        filled: dict[PageName, str] = {}
        self._restoring = self._spawn(kv.tiers.restore(self.sequence, targets, filled))
        # A callback, since a task that is cancelled before it starts runs none of its own code.
        self._restoring.add_done_callback(lambda _: kv.engine.finish_restore(self.sequence, filled))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if self._closed:
            self._free_if_quiet()
        elif isinstance(error, KvLostError):
            self.handle(events.SequenceLost(str(error)))
        elif isinstance(error, GrammarError):
            self.handle(events.SequenceFailed(str(error), by_grammar=True))
        elif error:
            self.handle(events.SequenceFailed(repr(error)))

    def _fail(self, code: StatusCode, cause: str) -> None:
        send_error(self._session, self._call, code, cause, self._take_work_seconds())
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._session.remove(self._call)
        self._end_lease()  # Before its blocks are freed.
        for task in self._tasks:
            task.cancel()
        self._free_if_quiet()

    def _free_if_quiet(self) -> None:
        """Waits for the tasks to end, since a transport may be writing to the sequence's blocks."""
        if not self._tasks:
            if self._submitted:
                self._shared.engine.remove(self.sequence)
            if self._tiers:
                self._tiers.forget(self.sequence)
            self._shared.on_freed(self)
