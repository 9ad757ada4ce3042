"""The thread that owns the scheduler and the runner. Everyone else sends it commands."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from triptych.runners.lm import LmRunner
from triptych.runners.request import BLOCK_TOKENS, Chunk, Sampled
from triptych.services.hosting import StepClock, die
from triptych.services.lm.pacing import Events, Pacer
from triptych.services.lm.scheduler import Scheduler
from triptych.services.lm.sequence import Lost, Sequence

log = logging.getLogger(__name__)


class Meter:
    """Where the steps' time goes."""

    def __init__(self) -> None:
        self.token_seconds = 0.0  # A moving average of the steps that decode.
        self.prefill_seconds = 0.0  # In all. Decoding fills any time there is, so it is left out.

    def add(self, chunks: list[Chunk], seconds: float) -> None:
        rows = [len(chunk.tokens) or BLOCK_TOKENS for chunk in chunks]
        self.prefill_seconds += seconds * (1 - rows.count(1) / sum(rows))
        if 1 in rows:
            self.token_seconds += 0.1 * (seconds - self.token_seconds)


class Engine:
    """Each `add` must be followed by one `remove`, however the sequence ends."""

    def __init__(
        self,
        runner: LmRunner,
        scheduler: Scheduler,
        deliver: Callable[[Events], object],
    ) -> None:
        self._runner, self._scheduler, self._deliver = runner, scheduler, deliver
        self._pacer, self.meter, self.clock = Pacer(), Meter(), StepClock(runner.kernels.progress)
        # Emptied before every step. What commands carry has its room reserved already.
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, sequence: Sequence) -> None:
        self._commands.put(partial(self._runner.state.add_request, sequence.id, sequence.items))
        self._commands.put(partial(self._scheduler.add, sequence))

    def remove(self, sequence: Sequence) -> None:
        self._commands.put(partial(self._scheduler.remove, sequence))
        self._commands.put(partial(self._runner.state.remove_request, sequence.id))

    def put_embedding(self, mm_hash: bytes, embedding: Tensor) -> None:
        self._commands.put(partial(self._scheduler.media.put, mm_hash, embedding))

    def put_kv(self, sequence: Sequence, start: int, kv: Tensor) -> None:
        self._commands.put(partial(self._write_kv, sequence, start, kv))

    def finish_import(self, sequence: Sequence) -> None:
        self._commands.put(partial(self._scheduler.imported, sequence))

    def read_kv(self, sequence: Sequence, start: int) -> Tensor:
        """Copies a frame of a Held sequence, on the caller's thread."""
        return self._runner.read_frame(sequence.holding, start)

    def state_frames(self, sequence: Sequence) -> int:
        return self._runner.state_frames(sequence.holding)

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            chunks: list[Chunk] = []
            while self._take_commands(wait=not chunks):
                chunks = self._scheduler.schedule()
                self._flush(len(chunks), pause=0)
                if chunks:
                    started = time.monotonic()
                    with self.clock:
                        self._scheduler.commit(chunks, self._step(chunks))
                    seconds = time.monotonic() - started
                    self.meter.add(chunks, seconds)
                    self._flush(len(chunks), pause=seconds)
        except Exception:
            die("LM engine")

    def _take_commands(self, wait: bool) -> bool:
        while wait or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command()
            wait = False
        return True

    def _step(self, chunks: list[Chunk]) -> Mapping[int, Sampled | Exception]:
        try:
            return self._runner.step(chunks, self._scheduler.media.embeddings)
        except Exception as error:
            # Find the culprit, so that it fails alone. But recurrent state may have moved on.
            if len(chunks) > 1 and not self._runner.slots:
                return {id_: x for chunk in chunks for id_, x in self._step([chunk]).items()}
            log.exception("A step failed.")
            return {chunk.sequence_id: error for chunk in chunks}

    def _write_kv(self, sequence: Sequence, start: int, kv: Tensor) -> None:
        if not sequence.awaits_kv:  # Its blocks may be another's by now.
            return
        try:
            self._runner.write_frame(sequence.holding, start, kv)
        except (ValueError, IndexError) as error:
            self._scheduler.remove(sequence, Lost(str(error)))

    def _flush(self, streams: int, pause: float) -> None:
        for source, target in self._scheduler.slots.take_copies():
            self._runner.copy_slot(source, target)
        events, self._scheduler.events = self._scheduler.events, []
        if due := self._pacer.release(events, streams, time.monotonic(), pause):
            self._deliver(due)
