"""Usage by tenant, in the metrics, the log and the status; and the headers of HTTP replies."""

import logging
import re
from collections import Counter

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import eventually, local_cluster, paused, question
from support.tiny import picture
from triptych.protos.v1.admin_pb2 import ModelStatus, TenantUsage
from triptych.protos.v1.inference_pb2 import Usage
from triptych.services.cli.status import status as print_status
from triptych.services.gateway.observability.usage import add_usage, billed_usage
from triptych.services.gateway.request.result import RequestResult
from triptych.services.runtime.logs import LOG_FILE, configure_logging

CHAT = {"messages": [{"role": "user", "content": "Go"}], "ignore_eos": True, "max_tokens": 4}
KEYS = {name: f"the_key_of_the_tenant_{name}" for name in ("ads", "search", "scarce", "fickle")}
ADMIN = {"authorization": "Bearer the-administrator"}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    file = tmp_path_factory.mktemp("log") / "log"
    logger = logging.getLogger("triptych")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("handlers", "propagate", "level"):
            patch.setattr(logger, name, getattr(logger, name))
        patch.setenv(LOG_FILE, str(file))
        configure_logging("text")
        yield file
        logger.handlers[0].close()


@pytest.fixture(scope="module")
def shared(vision_model, log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    tenants = {}
    for name, key in KEYS.items():
        (folder / name).write_text(key)
        tenants[name] = {"keys_file": str(folder / name)}
    tenants["scarce"]["limits"] = {"requests_per_minute": 1}
    tenants["fickle"]["limits"] = {"requests_per_minute": 10_000}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIPTYCH_ADMIN_KEY", "the-administrator")
        with local_cluster(vision_model, "e-p-d", tenants=tenants) as cluster:
            yield cluster


def metadata(tenant):
    return [("authorization", f"Bearer {KEYS[tenant]}")]


def post(cluster, tenant, body, request_id=""):
    headers = dict(metadata(tenant)) | {"x-request-id": request_id}
    return httpx.post(f"{cluster.url}/v1/chat/completions", json=body, headers=headers, timeout=60)


def usage_of(cluster, tenant):
    usages = cluster.status().models[0].usage
    return next((usage for usage in usages if usage.tenant == tenant), TenantUsage())


def line_with(log, text):
    eventually(lambda: text in log.read_text())
    return next(line for line in log.read_text().splitlines() if text in line)


def test_a_tenant_is_billed_alike_everywhere(shared, log, capsys):
    asked = question(picture(3), "What is it?", max_tokens=5)
    answers = [shared.generate(asked, metadata=metadata("ads")).usage for _ in range(2)]
    eventually(lambda: usage_of(shared, "ads").requests["ok"] == 2)
    usage = usage_of(shared, "ads")
    assert usage.prompt_tokens == 2 * answers[0].prompt_tokens
    assert usage.cached_tokens == answers[1].cached_tokens > 0
    assert (usage.generated_tokens, usage.media_units, usage.encoded_units) == (10, 14, 7)
    assert {pool for pool, s in usage.pool_seconds.items() if s} == {"encoder", "prefill", "decode"}

    as_tenant = {"authorization": f"Bearer {KEYS['ads']}"}
    assert "tenant" not in httpx.get(f"{shared.url}/metrics", headers=as_tenant).text
    assert httpx.get(f"{shared.url}/admin/metrics", headers=as_tenant).status_code == 401
    metrics = httpx.get(f"{shared.url}/admin/metrics", headers=ADMIN).text
    exported = {
        (sample.name, sample.labels.get("pool")): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
        if sample.labels.get("tenant") == "ads"
    }
    assert exported["triptych_tenant_generated_tokens_total", None] == 10
    assert exported["triptych_tenant_pool_seconds_total", "decode"] == usage.pool_seconds["decode"]

    lines = "\n".join(re.findall(r".* tenant=ads .*", log.read_text()))
    logged = Counter()
    for pool, seconds in re.findall(r"pool_seconds\.(\w+)=(\S+)", lines):
        logged[pool] += float(seconds)
    assert logged == pytest.approx(dict(usage.pool_seconds), abs=1e-5)
    for field in ("queue_seconds.lm=", "stage_seconds.encode=", "working_seconds.prefill="):
        assert field in lines

    print_status(shared.address)
    printed = capsys.readouterr().out
    assert re.search(rf"ads +2 +{usage.prompt_tokens} +{usage.cached_tokens} +10 +14 ", printed)
    page = httpx.get(f"{shared.url}/admin/status", headers=ADMIN).text
    assert KEYS["ads"] not in metrics + log.read_text() + printed + page


def test_the_tenants_seconds_add_up_to_a_pools_busy_time(shared):
    def unbilled_seconds():
        shared.assert_idle()
        status = shared.status()
        seconds = Counter()
        for replica in status.replicas:
            seconds[replica.pool] += replica.gauges.get("busy_seconds", 0)
        for usage in status.models[0].usage:
            seconds.subtract(usage.pool_seconds)
        return seconds["prefill"]

    before = unbilled_seconds()
    asked = question("These share their steps", max_tokens=2)
    answers = [shared.generate.future(asked, metadata=metadata("fickle")) for _ in range(4)]
    for answer in answers:
        answer.result()
    assert unbilled_seconds() == pytest.approx(before, abs=1e-4)


def test_only_an_administrator_sees_the_usage(shared):
    reply = httpx.get(f"{shared.url}/admin/status", headers=dict(metadata("search")))
    assert reply.status_code == 401


def test_a_cancelled_request_is_billed_for_what_it_used(shared):
    with paused(shared.service("decode").runner, "step") as decoding:
        stream = shared.stream(question("Go", max_tokens=50), metadata=metadata("search"))
        assert decoding.wait(60)
        stream.cancel()
        eventually(lambda: usage_of(shared, "search").requests["cancelled"])
    usage = usage_of(shared, "search")
    assert usage.prompt_tokens and usage.generated_tokens == 1
    assert usage.pool_seconds["prefill"] > 0


def test_a_refusal_is_logged_with_its_tenant_field_and_cause(shared, log):
    post(shared, "fickle", CHAT | {"top_p": 7}, "bad-option")
    line = line_with(log, "client_request_id=bad-option ")
    assert 'tenant=fickle outcome=invalid_request field=top_p cause="must be ' in line

    post(shared, "fickle", CHAT | {KEYS["fickle"]: 1}, "key-as-field")
    assert 'field="?"' in line_with(log, "client_request_id=key-as-field ")

    eventually(lambda: post(shared, "scarce", CHAT).status_code == 429)
    assert "requests_per_minute" in line_with(log, "tenant=scarce outcome=rate_limit_exceeded")

    httpx.post(f"{shared.url}/v1/chat/completions", headers={"x-request-id": "no-key"})
    assert "outcome=invalid_api_key" in line_with(log, "client_request_id=no-key ")


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_has_its_id_its_timing_and_its_limits(shared, log, stream):
    reply = post(shared, "fickle", CHAT | {"stream": stream})
    assert reply.headers["x-request-id"] in reply.text
    assert f" request_id={reply.headers['x-request-id']} " in line_with(
        log, f"{reply.headers['x-request-id']} tenant=fickle"
    )
    timing = dict(entry.split(";dur=") for entry in reply.headers["server-timing"].split(", "))
    assert 0 < float(timing["prefill"]) <= float(timing["total"])
    assert reply.headers["x-ratelimit-limit-requests"] == "10000"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/models", "/nowhere", "/health"])
@pytest.mark.parametrize("key", [KEYS["fickle"], "wrong"])
def test_every_reply_has_the_callers_id(shared, path, key):
    headers = {"authorization": f"Bearer {key}", "x-request-id": "mine-1"}
    method = "POST" if "chat" in path else "GET"
    reply = httpx.request(method, shared.url + path, headers=headers)
    assert reply.headers["x-request-id"] == "mine-1"
    assert "total;dur=" in reply.headers["server-timing"]


def test_a_callers_id_is_bounded_and_plain_and_never_its_key(shared):
    def returned(request_id):
        return post(shared, "fickle", {}, request_id).headers["x-request-id"]

    assert returned('a b"<c>') == "a_b__c_"
    assert returned("x" * 500) == "x" * 128
    assert re.fullmatch("[0-9a-f]{32}", returned(f"id-{KEYS['fickle']}"))


def test_replicas_know_a_request_by_an_id_that_no_caller_chooses(shared, log):
    asked = question("Go", max_tokens=2)
    asked.request_id = "chosen"
    shared.generate(asked, metadata=metadata("fickle"))
    unique_id = re.search(r"unique_id=(\w+)", line_with(log, " request_id=chosen "))[1]
    assert line_with(log, f"Stream ended. request_id={unique_id} ")


def test_a_prompt_that_was_never_computed_is_not_billed():
    result = RequestResult(usage=Usage(prompt_tokens=90, media_units=7, encoded_units=2))
    result.charge("encoder", 0.5)
    assert billed_usage(result) == TenantUsage(
        requests={"cancelled": 1}, encoded_units=2, pool_seconds={"encoder": 0.5}
    )


def test_a_resumed_stream_is_not_billed_for_its_earlier_part():
    result = RequestResult(
        outcome="ok",
        usage=Usage(prompt_tokens=90, cached_tokens=16, completion_tokens=10),
        resumed_usage=Usage(cached_tokens=16, completion_tokens=6),
    )
    assert billed_usage(result) == TenantUsage(
        requests={"ok": 1}, prompt_tokens=90, generated_tokens=4
    )


def test_usage_is_summed_over_gateways():
    ads = TenantUsage(tenant="ads", requests={"ok": 1}, prompt_tokens=5, pool_seconds={"lm": 1})
    search = TenantUsage(tenant="search", requests={"timeout": 1})
    model = ModelStatus(usage=[ads])
    add_usage(model, [ModelStatus(usage=[search, ads])])
    twice = TenantUsage(tenant="ads", requests={"ok": 2}, prompt_tokens=10, pool_seconds={"lm": 2})
    assert list(model.usage) == [twice, search]
