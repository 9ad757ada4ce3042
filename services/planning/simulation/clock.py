"""Simulated time, and a device whose time several replicas may share."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run_until(self, time: float) -> None:
        while self._due and self._due[0][0] <= time:
            self.now, _, action = heapq.heappop(self._due)
            action()
        self.now = time


@dataclass(eq=False)
class Job:
    left: float  # The seconds that it would still take alone.
    is_encoding: bool
    on_end: Callable[[], None]
    speed: float = 1.0


class SharedDevice:
    """Runs jobs side by side. Those of one kind split its time evenly."""

    def __init__(self, clock: Clock, sharing: tuple[float, float]) -> None:
        """`sharing` has the speeds of encoding and of the LM, while both run."""
        self._clock = clock
        self._sharing = sharing
        self._jobs: list[Job] = []
        self._settled_at = 0.0
        self._version = 0

    def start(self, job: Job) -> None:
        self._settle()
        self._jobs.append(job)
        self._plan()

    def shorten(self, job: Job, step_seconds: float) -> int:
        """Ends a job of equal steps with its present one. Returns how many steps that drops."""
        self._settle()
        dropped = max(0, int(job.left / step_seconds - 1e-6))
        job.left -= dropped * step_seconds
        self._plan()
        return dropped

    def _settle(self) -> None:
        for job in self._jobs:
            job.left -= (self._clock.now - self._settled_at) * job.speed
        self._settled_at = self._clock.now

    def _plan(self) -> None:
        self._version = version = self._version + 1
        if not (jobs := self._jobs):
            return
        encoding = sum(job.is_encoding for job in jobs)
        for job in jobs:
            alike = encoding if job.is_encoding else len(jobs) - encoding
            job.speed = (1 if alike == len(jobs) else self._sharing[not job.is_encoding]) / alike
        first = min(jobs, key=lambda job: job.left / job.speed)
        self._clock.after(max(0, first.left) / first.speed, lambda: self._end(first, version))

    def _end(self, job: Job, version: int) -> None:
        if version == self._version:
            self._settle()
            self._jobs.remove(job)
            self._plan()
            job.on_end()
