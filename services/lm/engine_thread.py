"""The thread that drives a replica's engine, and so owns its scheduler and its runner."""

import os
import sys
import threading
import time
from collections.abc import Callable

from triptych.runners.interface.runner import Runner
from triptych.services.lm.engine import Engine, Events
from triptych.services.lm.scheduler import Scheduler
from triptych.services.runtime.service import StallClock, exit_fatally


class EngineThread:
    def __init__(self, runner: Runner, scheduler: Scheduler, deliver: Callable[[Events], object]):
        self._woken = threading.Event()
        self._closing = False
        self.engine = Engine(runner, scheduler, deliver, self._woken.set, time.monotonic)
        self.clock = StallClock(runner.progress)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._woken.set()
        self._thread.join()

    def _run(self) -> None:
        engine = self.engine
        try:
            if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
                os.nice(engine.runner.niceness)
            while not self._closing:
                with self.clock:
                    if engine.in_flight or engine.begin_step():
                        engine.end_step()
                        continue
                self._woken.wait()
                self._woken.clear()
        except Exception:
            exit_fatally("LM engine")
