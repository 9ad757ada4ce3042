"""The thread that owns the scheduler and the runner. Everyone else sends it commands."""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from torch import Tensor

from triptych.runners.interface.errors import DeviceLostError
from triptych.runners.interface.request import ModelOutput, ScheduledSequence
from triptych.runners.interface.runner import Runner
from triptych.services.lm.events import Event, PagesComputed, PagesReserved
from triptych.services.lm.scheduler import Scheduler
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.step_stats import StepStats
from triptych.services.runtime.service import StallClock, exit_fatally

log = logging.getLogger(__name__)

Step = list[ScheduledSequence]
Events = list[tuple[Sequence, Event]]

# These let a transport at pages that a device may still use.
PAGE_EVENTS = {PagesComputed, PagesReserved}


class Engine:
    """Runs the loop of schedule, execute and commit.

    Each `add` must be followed by one `remove`, however the sequence ends.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler, deliver: Callable[[Events], object]):
        self._runner, self._scheduler, self._deliver = runner, scheduler, deliver
        self._encoder_cache = scheduler.cache.encoder_cache
        self.stats, self.clock = StepStats(), StallClock(runner.progress)
        # Emptied before every step. The cache has reserved space for what commands carry.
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

    def finish_kv_transfer(self, sequence: Sequence, first_token: int) -> None:
        self._commands.put(partial(self._scheduler.finish_kv_transfer, sequence, first_token))

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
                os.nice(self._runner.niceness)
            step: Step = []
            while self._take_commands(wait=not step):
                step = self._scheduler.schedule()
                self._flush()
                if step:
                    with self.clock:
                        self._compute(step)
        except Exception:
            exit_fatally("LM engine")

    def _take_commands(self, wait: bool) -> bool:
        while wait or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command()
            wait = False
        return True

    def _compute(self, step: Step) -> None:
        """Runs a step. While a device computes it, queues the next, if that only decodes."""
        sequences = (self._scheduler.sequences[scheduled.sequence_id] for scheduled in step)
        prefilling = [s for s in sequences if len(s.tokens) == s.prompt_length]
        started, output = time.monotonic(), self._execute(step)
        while step:
            ahead, next_output = self._execute_ahead(step, output)
            self._scheduler.commit(step, output)
            seconds, started = time.monotonic() - started, time.monotonic()
            self.stats.add(step, seconds)
            while prefilling:
                prefilling.pop().prefill_seconds += seconds
            self._scheduler.quick_prefill_tokens = self.stats.quick_prefill_tokens
            self._flush()
            step, output = ahead, next_output

    def _execute(self, step: Step) -> ModelOutput:
        try:
            return self._runner.step(step, self._encoder_cache.embeddings)
        except DeviceLostError:
            raise
        except Exception as error:
            # Find the culprit, so that it fails alone. But recurrent state may have moved on.
            if len(step) == 1 or self._runner.state_slots:
                log.exception("A step failed.")
                return {scheduled.sequence_id: error.with_traceback(None) for scheduled in step}
        return {id_: result for alone in step for id_, result in self._execute([alone]).items()}

    def _execute_ahead(self, step: Step, output: ModelOutput) -> tuple[Step, ModelOutput]:
        if not self._runner.is_pending(output) or not self._commands.empty():
            return [], {}
        ahead = self._scheduler.schedule_ahead(step)
        try:
            return ahead, self._runner.step(ahead, {}) if ahead else {}
        except DeviceLostError:
            raise
        except Exception as error:  # Unless state has moved on, the usual step can try again.
            failed = ahead if self._runner.state_slots else []
            return failed, {scheduled.sequence_id: error for scheduled in failed}

    def _take_embedding(self, mm_hash: bytes, embedding: Tensor) -> None:
        if mm_hash in self._encoder_cache:
            self._encoder_cache.put(mm_hash, self._runner.take_embedding(embedding))

    def _flush(self) -> None:
        for source, target in self._scheduler.cache.states.take_copies():
            self._runner.copy_state(source, target)
        if events := self._scheduler.outbox:
            self._scheduler.outbox = []
            if PAGE_EVENTS & {type(event) for _, event in events}:
                self._runner.synchronize()
            self._deliver(events)
