"""Records where a request ran, and for how long."""

import time
import uuid
from dataclasses import dataclass

from triptych.protos.v1.inference_pb2 import Stage


@dataclass(slots=True)
class _Span:
    start: float
    end: float
    count: int = 0
    working: float = 0.0


class Timeline:
    """A request's id, its time of arrival, and its stages on each replica."""

    def __init__(self, gateway: str) -> None:
        self.request_id = uuid.uuid4().hex
        self.gateway = gateway
        self.arrived = time.monotonic()
        self.reading_seconds = 0.0  # How long its preparation has waited for files to be decoded.
        self._spans: dict[tuple[str, str], _Span] = {}

    def add(
        self,
        name: str,
        replica: str,
        start: float,
        count: int,
        working: float,
        end: float | None = None,
    ) -> None:
        """Records work on a replica. Work of one name on one replica merges into one stage."""
        end = end or time.monotonic()
        span = self._spans.get((name, replica))
        if not span:
            span = self._spans[name, replica] = _Span(start, end)
        span.start = min(span.start, start)
        span.end = max(span.end, end)
        span.count += count
        span.working += working

    def end_preparation(self, tokens: int) -> None:
        working = time.monotonic() - self.arrived - self.reading_seconds
        self.add("prepare", self.gateway, self.arrived, tokens, working)

    def stages(self) -> list[Stage]:
        stages = []
        for (name, replica), span in self._spans.items():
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
