"""Records where a request ran, and for how long."""

import time
import uuid

from triptych.protos.v1.inference_pb2 import Stage


class Timeline:
    """A request's id, its time of arrival, and its stages on each replica."""

    def __init__(self, gateway: str) -> None:
        self.request_id, self.gateway = uuid.uuid4().hex, gateway
        self.arrived = time.monotonic()
        self._spans: dict[tuple[str, str], tuple[float, float, int]] = {}

    def add(
        self, name: str, replica: str, start: float, count: int, end: float | None = None
    ) -> None:
        """Records work on a replica. Work of one name on one replica merges into one stage."""
        end = end or time.monotonic()
        first, last, total = self._spans.get((name, replica), (start, end, 0))
        self._spans[name, replica] = min(first, start), max(last, end), total + count

    def stages(self) -> list[Stage]:
        stages = []
        for (name, replica), (start, end, count) in self._spans.items():
            start = max(start, self.arrived)
            stage = Stage(name=name, replica=replica, count=count)
            stage.start_seconds, stage.duration_seconds = start - self.arrived, end - start
            stages.append(stage)
        return sorted(stages, key=lambda stage: stage.start_seconds)
