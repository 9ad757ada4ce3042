import http.server
import json
import re
import threading

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import eventually, local_cluster, question
from support.processes import ROOT
from support.tiny import picture
from triptych.services.runtime.logs import configure_logging


def samples(cluster):
    pages = (httpx.get(f"{cluster.url}{path}").text for path in ("/metrics", "/admin/metrics"))
    families = text_string_to_metric_families("".join(pages))
    return [sample for family in families for sample in family.samples]


def test_the_dashboard_and_the_manual_name_only_real_metrics(cluster):
    cluster.generate(question(picture(40)))
    forced = question("Say it", ignore_eos=False, max_tokens=100)  # A grammar's tokens are drafts.
    forced.constraint.regex = "one two three four five six seven"
    cluster.generate(forced)
    cluster.assert_idle()
    served = {sample.name for sample in samples(cluster)}
    dashboard = (ROOT / "deploy/grafana/triptych.json").read_text()
    assert len(json.loads(dashboard)["panels"]) > 10
    assert set(re.findall(r"triptych_\w+", dashboard)) <= served
    manual = (ROOT / "docs/reference/observability.md").read_text()
    names = {name.removesuffix("_bucket") for name in served}
    assert set(re.findall(r"`(triptych_\w+)[`{]", manual)) - {"triptych_replica_NAME"} <= names
    gauges = {gauge for replica in cluster.status().replicas for gauge in replica.gauges}
    assert [gauge for gauge in gauges if f"`{gauge}`" not in manual] == []


def test_each_unit_is_counted_once_by_where_it_came_from(cluster):
    def counts():
        return [cluster.metric(name) for name in ("encoded_units_total", "reused_units_total")]

    before = counts()
    for opening in ("One", "One", "Two"):
        cluster.generate(question(opening, picture(41)))
    assert [after - was for after, was in zip(counts(), before, strict=True)] == [7, 14]
    stages = {
        s.labels["stage"] for s in samples(cluster) if s.name == "triptych_stage_seconds_count"
    }
    assert stages == {"prepare", "read", "encode", "prefill", "transfer", "decode"}


@pytest.fixture
def collector():
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_one_trace_and_one_request_id_cover_every_stage(
    vision_model, collector, tmp_path, monkeypatch
):
    (endpoint, spans), trace_id, parent = collector, "ab" * 16, "cd" * 8
    with monkeypatch.context() as patch:
        patch.setenv("TRIPTYCH_LOG_FILE", str(log := tmp_path / "log"))
        configure_logging("json")
    with local_cluster(vision_model, "e-p-d", otlp_endpoint=endpoint) as cluster:
        metadata = [("traceparent", f"00-{trace_id}-{parent}-01")]
        response = cluster.generate(question("Private words", picture(1)), metadata=metadata)
    configure_logging()

    eventually(lambda: len(spans) == 7)
    [root] = [span for span in spans if span.parent_span_id.hex() == parent]
    children = [span for span in spans if span.parent_span_id == root.span_id]
    assert {span.trace_id.hex() for span in spans} == {trace_id}
    assert {(s.name, s.attributes[0].value.string_value) for s in children} == {
        (stage.name, stage.replica) for stage in response.stages
    }
    assert all(span.attributes[2].key == "triptych.working_seconds" for span in children)
    started, *lines = map(json.loads, log.read_text().splitlines())
    assert "native tier" in started["message"]
    assert [line["request_id"] for line in lines] == [response.request_id] * 3
    assert [line["trace_id"] for line in lines if "outcome" in line] == [trace_id]
    assert "Private" not in log.read_text() + str(spans)
