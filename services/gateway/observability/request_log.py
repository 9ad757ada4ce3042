"""Records each ended request in the metrics, the log, a trace and the status page."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from triptych.services.config.settings import Settings
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.request.result import RequestResult
from triptych.services.runtime.logs import fields

log = logging.getLogger(__name__)

RECENT_REQUESTS = 20


class RequestLog:
    """Records requests as they end, and keeps the latest for the status page."""

    def __init__(self, settings: Settings) -> None:
        self._log_requests = settings.log_requests
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT_REQUESTS)
        self._tracer = None
        if settings.otlp_endpoint:
            from triptych.services.gateway.observability.tracing import Tracer

            self._tracer = Tracer(settings.otlp_endpoint)

    def record(
        self,
        timeline: Timeline,
        result: RequestResult,
        headers: Mapping[str, str],
        metrics: Metrics,
        model_key: str,
    ) -> None:
        seconds = time.monotonic() - timeline.arrived
        stages = timeline.stages()
        metrics.requests.labels(result.outcome).inc()
        for stage in stages:
            metrics.stage_seconds.labels(stage.name).observe(stage.duration_seconds)
            metrics.stage_working_seconds.labels(stage.name).observe(stage.working_seconds)
        labels = {"model": model_key, "slo": result.verdict}
        entry: dict[str, Any] = {
            "request_id": timeline.request_id,
            "outcome": result.outcome,
            **{f.name: getattr(result.usage, f.name) for f in result.usage.DESCRIPTOR.fields},
            "media_rows": result.media_rows,
            **{name: value for name, value in labels.items() if value},
        }
        if self._tracer:
            entry["trace_id"] = self._tracer.emit(headers, seconds, entry, stages)
        entry["seconds"] = round(seconds, 3)
        if self._log_requests:
            log.info("Request ended.", extra=fields(**entry))
        spans = [
            (s.name, s.replica, s.start_seconds, s.duration_seconds, s.working_seconds)
            for s in stages
        ]
        self.recent.appendleft(entry | {"stages": spans})

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()
