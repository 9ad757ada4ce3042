"""Simulated replicas. Each is also the router's view of itself."""

from collections import deque
from collections.abc import Callable
from functools import partial

from triptych.protos.v1.admin_pb2 import EncoderLoad, LmLoad, ReplicaLoad
from triptych.runners.interface.request import BLOCK_TOKENS, NO_END, SampledToken, ScheduledSequence
from triptych.services.gateway.routing.peer_load import PeerLoad
from triptych.services.lm import events
from triptych.services.lm.cache.block_pool import BlockPool
from triptych.services.lm.cache.encoder_cache import EncoderCache
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.scheduler import Scheduler, SchedulerConfig
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.step_stats import quick_rows, step_size
from triptych.services.planning.costs import EncoderCosts, LmCosts
from triptych.services.planning.simulation.clock import Job, SharedDevice
from triptych.services.replica.devices import MIN_EMBEDDING_ROWS

TOKEN = SampledToken(1)
# Up to so many steps that only decode are run as one, unless a command comes. That saves the
# scheduler most of its calls.
RUN_STEPS = 64

QueuedUnit = tuple[int, Callable[[], None]]  # Its rows, and what to call once it is encoded.


class SimulatedEncoder(PeerLoad):
    def __init__(self, costs: EncoderCosts, device: SharedDevice) -> None:
        super().__init__()
        self._costs, self._device = costs, device
        self._queue: deque[QueuedUnit] = deque()
        self._running = False
        seconds = costs.unit_seconds(costs.typical_rows)
        load = EncoderLoad(batch_units=costs.batch_units, unit_seconds=seconds)
        self.take_report(ReplicaLoad(encoder=load))

    def encode(self, unit: QueuedUnit) -> None:
        self._queue.append(unit)
        self._next_batch()

    def _next_batch(self) -> None:
        if self._queue and not self._running:
            batch = [self._queue.popleft() for _ in range(self._costs.batch_units) if self._queue]
            seconds, self._running = self._costs.seconds([rows for rows, _ in batch]), True
            self._device.start(Job(seconds, True, partial(self._end_batch, batch)))

    def _end_batch(self, batch: list[QueuedUnit]) -> None:
        self._running = False
        self._next_batch()
        self.units -= len(batch)
        for _, on_encoded in batch:
            on_encoded()


class SimulatedLm(PeerLoad):
    """The engine's loop around the real scheduler and cache manager."""

    def __init__(
        self,
        costs: LmCosts,
        device: SharedDevice,
        deliver: Callable[["SimulatedLm", Sequence, events.Event], None],
    ) -> None:
        """`deliver` gets every event but the tokens in the midst of an answer."""
        super().__init__()
        self._costs, self._device, self._deliver = costs, device, deliver
        chunks = costs.prefill_tokens, costs.prefill_tokens_beside_decodes
        cache = CacheManager(BlockPool(costs.kv_blocks), EncoderCache(MIN_EMBEDDING_ROWS))
        self.scheduler = Scheduler(SchedulerConfig(costs.max_sequences, *chunks), cache)
        self._commands: deque[Callable[[], None]] = deque()
        self._busy, self._repeats = False, 0
        self._run: tuple[Job, float] | None = None  # A job of several steps, and each one's time.
        self.take_report(ReplicaLoad(lm=LmLoad(kv_blocks=costs.kv_blocks, context_length=NO_END)))

    def command(self, command: Callable[[], None]) -> None:
        """Runs it before the next step."""
        self._commands.append(command)
        if self._run:
            self._repeats -= self._device.shorten(*self._run)
            self._run = None
        if not self._busy:
            self._next_step()

    def _next_step(self) -> None:
        self._busy, step = True, list[ScheduledSequence]()
        while not step:
            while self._commands:
                self._commands.popleft()()
            step = self.scheduler.schedule()
            self._flush()
            if not step and not self._commands:
                self._busy = False
                return
        size = step_size(step)
        seconds = float(self._costs.seconds(*size))
        if only_decodes := size[0] == size[1] == len(step):
            self._repeats = 0 if self._commands else self._safe_repeats(step)
        else:
            self.scheduler.quick_prefill_tokens = quick_rows(size[0], seconds)
        job = Job(seconds * (1 + self._repeats), False, partial(self._end_step, step))
        self._run = (job, seconds) if only_decodes and self._repeats else None
        self._device.start(job)

    def _safe_repeats(self, step: list[ScheduledSequence]) -> int:
        """How often a step of decodes can run again, with no sequence ending or preempted."""
        sequences = [self.scheduler.sequences[each.sequence_id] for each in step]
        if any(s.is_kv_producer or not s.num_generated_tokens for s in sequences):
            return 0
        left = min(s.max_length - len(s.tokens) for s in sequences) - 2
        room = BLOCK_TOKENS * (self.scheduler.cache.blocks.available // len(step) - 1)
        return max(0, min(left, room, RUN_STEPS))

    def _end_step(self, step: list[ScheduledSequence]) -> None:
        scheduler, repeats, self._run, self._repeats = self.scheduler, self._repeats, None, 0
        scheduler.commit(step, {each.sequence_id: TOKEN for each in step if each.sampling_params})
        for each in step if repeats else ():
            sequence = scheduler.sequences[each.sequence_id]
            sequence.tokens += [TOKEN.id] * repeats
            scheduler.cache.allocate(sequence, len(sequence.tokens) - 1)
            scheduler.cache.advance(sequence, len(sequence.tokens) - 1)
        self._flush()
        # As a poll would tell the router.
        self.others_kv_blocks = max(0, scheduler.cache.blocks.used - self.kv_blocks)
        self._next_step()

    def _flush(self) -> None:
        outbox, self.scheduler.outbox = self.scheduler.outbox, []
        for sequence, event in outbox:
            if type(event) is not events.NewToken or event.first or event.last:
                self._deliver(self, sequence, event)
