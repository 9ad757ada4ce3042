"""The thread that owns the scheduler and the runner. Everyone else sends it commands."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from torch import Tensor

from triptych.runners.errors import DeviceLostError
from triptych.runners.request import BLOCK_TOKENS, Chunk
from triptych.runners.runner import Results, Runner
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
        runner: Runner,
        scheduler: Scheduler,
        deliver: Callable[[Events], object],
    ) -> None:
        self._runner, self._scheduler, self._deliver = runner, scheduler, deliver
        self._pacer, self.meter, self.clock = Pacer(), Meter(), StepClock(runner.progress)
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
        self._commands.put(partial(self._take_embedding, mm_hash, embedding))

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
                    with self.clock:
                        self._compute(chunks)
        except Exception:
            die("LM engine")

    def _take_commands(self, wait: bool) -> bool:
        while wait or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command()
            wait = False
        return True

    def _compute(self, chunks: list[Chunk]) -> None:
        """One step; and while it runs on a device, the next, so long as only decoding is due."""
        started, results = time.monotonic(), self._step(chunks)
        while chunks:
            following, coming = self._step_ahead(chunks, results)
            self._scheduler.commit(chunks, results)
            seconds, started = time.monotonic() - started, time.monotonic()
            self.meter.add(chunks, seconds)
            self._flush(len(chunks), pause=seconds)
            chunks, results = following, coming

    def _step(self, chunks: list[Chunk]) -> Results:
        try:
            return self._runner.step(chunks, self._scheduler.media.embeddings)
        except DeviceLostError:
            raise
        except Exception as error:
            # Find the culprit, so that it fails alone. But recurrent state may have moved on.
            if len(chunks) == 1 or self._runner.slots:
                log.exception("A step failed.")
                return {chunk.sequence_id: error.with_traceback(None) for chunk in chunks}
        return {id_: result for chunk in chunks for id_, result in self._step([chunk]).items()}

    def _step_ahead(self, chunks: list[Chunk], results: Results) -> tuple[list[Chunk], Results]:
        # A plain dict is of a step that has ended, and whose tokens are not on the device.
        if not self._runner.runs_ahead or isinstance(results, dict) or not self._commands.empty():
            return [], {}
        following = self._scheduler.following(chunks)
        try:
            return following, self._runner.step(following, {}) if following else {}
        except DeviceLostError:
            raise
        except Exception as error:  # Unless state has moved on, the usual step can try again.
            failed = following if self._runner.slots else []
            return failed, {chunk.sequence_id: error for chunk in failed}

    def _take_embedding(self, mm_hash: bytes, embedding: Tensor) -> None:
        if mm_hash in self._scheduler.media:
            self._scheduler.media.put(mm_hash, self._runner.take_embedding(embedding))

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
