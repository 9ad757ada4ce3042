"""Records where a request waited and ran, and for how long."""

import contextlib
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from triptych.protos.v1.inference_pb2 import Stage

# Later attempts' stages merge with this one's, since background work may be preempted without end.
MAX_ATTEMPTS = 8


@dataclass(slots=True)
class _Span:
    start: float
    end: float
    count: int = 0
    working: float = 0.0


@dataclass(slots=True)
class _Wait:
    seconds: float = 0.0  # Of the waits that have ended.
    waiters: int = 0  # The parts of the request that are in the queue now.
    since: float = 0.0  # When `waiters` last rose from 0.


@dataclass(frozen=True, slots=True)
class StageTime:
    """A request's time in one stage, over all replicas."""

    seconds: float  # For which the stage was under way on any replica.
    working_seconds: float


class Timeline:
    """A request's ids, its time of arrival, its waits in queues, and its stages on each replica."""

    def __init__(self, gateway: str, client_request_id: str = "") -> None:
        self.unique_id = uuid.uuid4().hex  # Queues and replicas know the request by this.
        # The id in the response. A gRPC caller or a resume token may replace it.
        self.request_id = self.unique_id
        # The caller's x-request-id. It need not be unique, so nothing is keyed by it.
        self.client_request_id = client_request_id
        self.gateway = gateway
        self.arrived = time.monotonic()
        self.reading_seconds = 0.0  # How long its preparation has waited for files to be decoded.
        self._attempt = 1
        self._spans: dict[tuple[str, str, int], _Span] = {}  # By name, replica and attempt.
        self._waits = defaultdict[str, _Wait](_Wait)

    def add(
        self,
        name: str,
        replica: str,
        start: float,
        count: int,
        working: float,
        end: float | None = None,
    ) -> None:
        """Records work on a replica. An attempt's work of one name there merges into one stage."""
        end = end or time.monotonic()
        key = (name, replica, self._attempt)
        span = self._spans.get(key)
        if not span:
            span = _Span(start, end)
            self._spans[key] = span
        span.start = min(span.start, start)
        span.end = max(span.end, end)
        span.count += count
        span.working += working

    def begin_attempt(self) -> None:
        """Ends the present stages after a failure, so that none spans the outage."""
        self._attempt = min(self._attempt + 1, MAX_ATTEMPTS)

    @contextlib.contextmanager
    def waiting(self, queue: str) -> Iterator[None]:
        """Records the block as a wait in a queue. Waits that overlap count once."""
        wait = self._waits[queue]
        if not wait.waiters:
            wait.since = time.monotonic()
        wait.waiters += 1
        try:
            yield
        finally:
            wait.waiters -= 1
            if not wait.waiters:
                wait.seconds += time.monotonic() - wait.since

    def add_wait(self, queue: str, seconds: float) -> None:
        """Records a wait that a replica has timed. Choices wait side by side, so the longest
        counts."""
        wait = self._waits[queue]
        wait.seconds = max(wait.seconds, seconds)

    def end_preparation(self, tokens: int) -> None:
        working = time.monotonic() - self.arrived - self.reading_seconds
        self.add("prepare", self.gateway, self.arrived, tokens, working)

    def queue_seconds(self) -> dict[str, float]:
        """Returns the time in each queue so far, with any wait that has not ended."""
        now = time.monotonic()
        return {
            queue: wait.seconds + (now - wait.since if wait.waiters else 0.0)
            for queue, wait in self._waits.items()
        }

    def stages(self) -> list[Stage]:
        stages = []
        for (name, replica, _), span in self._spans.items():
            start = max(span.start, self.arrived)
            stage = Stage(
                name=name,
                replica=replica,
                count=span.count,
                start_seconds=start - self.arrived,
                duration_seconds=span.end - start,
                # Pages, and a request's choices, are worked on side by side.
                working_seconds=min(span.working, span.end - start),
            )
            stages.append(stage)
        return sorted(stages, key=lambda stage: stage.start_seconds)

    def stage_times(self) -> dict[str, StageTime]:
        """Returns the time in each stage so far, in the order in which the stages began."""
        by_name = defaultdict[str, list[Stage]](list)
        for stage in self.stages():
            by_name[stage.name].append(stage)
        return {name: _merge(stages) for name, stages in by_name.items()}


def _merge(stages: list[Stage]) -> StageTime:
    """Takes stages in the order of their starts. Overlaps count once, and gaps not at all."""
    seconds = 0.0
    counted_until = 0.0
    for stage in stages:
        end = max(counted_until, stage.start_seconds + stage.duration_seconds)
        seconds += end - max(counted_until, stage.start_seconds)
        counted_until = end
    working = sum(stage.working_seconds for stage in stages)
    return StageTime(seconds=seconds, working_seconds=min(working, seconds))
