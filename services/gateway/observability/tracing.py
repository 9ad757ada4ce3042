"""Sends each request to an OpenTelemetry collector as one trace.

The gateway leads every stage and times it, so no other service needs an exporter or a true clock.
"""

import time
from collections.abc import Mapping, Sequence

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from triptych.protos.v1.inference_pb2 import Stage

ROUTE = "/v1/traces"


class Tracer:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "triptych"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        url = endpoint.rstrip("/").removesuffix(ROUTE) + ROUTE
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=3)))
        self._tracer = self._provider.get_tracer("triptych")

    def emit(
        self,
        headers: Mapping[str, str],
        seconds: float,
        attributes: Mapping[str, str | int | float],
        stages: Sequence[Stage],
    ) -> str:
        """Exports a request that has just ended, and returns its trace id.

        The spans join the caller's trace if the headers name one.
        """
        ended = time.time_ns()
        arrived = ended - int(seconds * 1e9)
        root = self._tracer.start_span(
            "generate",
            context=TraceContextTextMapPropagator().extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes={f"triptych.{name}": value for name, value in attributes.items()},
            start_time=arrived,
        )
        if attributes["outcome"] in ("internal", "unavailable"):
            root.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(root)
        for stage in stages:
            start = arrived + int(stage.start_seconds * 1e9)
            span = self._tracer.start_span(
                stage.name,
                context=parent,
                attributes={
                    "triptych.replica": stage.replica,
                    "triptych.count": stage.count,
                    "triptych.working_seconds": stage.working_seconds,
                },
                start_time=start,
            )
            span.end(start + int(stage.duration_seconds * 1e9))
        root.end(ended)
        return trace.format_trace_id(root.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()
