"""Tenants on two real gateways that share their workers."""

import contextlib
import http.client
import socket
import threading

import grpc
import httpx
import pytest

from support.cluster import Client, eventually, local_cluster, paused, question
from triptych.protos.internal import kserve_pb2 as kserve
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.client.errors import OverloadedError, typed_error
from triptych.services.gateway.api.grpc import reader
from triptych.services.gateway.api.http import unread_body
from triptych.services.gateway.request.admission import OVERHEAD_BYTES
from triptych.services.gateway.routing import arbiter
from triptych.services.gateway.tenants import registry
from triptych.services.replica.replica import Replica

MB = 1 << 20
BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "model": "tiny"}
TENANTS = {
    "at-once": {"limits": {"requests": 5}},
    "requests": {"limits": {"requests_per_minute": 10}},
    "tokens": {"limits": {"tokens_per_minute": 50}},
    "narrow": {"models": ["other"]},
    "nothing": {"models": []},
    "free": {"weight": 3, "best_priority": -2},
    "renewed": {},
}


def key_of(tenant):
    return f"SECRET-0123456789-{tenant}"


def bearer(tenant):
    return [("authorization", f"Bearer {key_of(tenant)}")]


def post(gateway, tenant, path="/v1/chat/completions", **fields):
    return httpx.post(gateway.url + path, json=BODY | fields, headers=bearer(tenant), verify=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("keys")


@pytest.fixture(scope="module")
def first(text_model, folder):
    for name in TENANTS:
        (folder / name).write_text(key_of(name))
    tenants = {name: own | {"keys_file": str(folder / name)} for name, own in TENANTS.items()}
    models = {"other": {"model": str(text_model), "served_model_name": "second"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
        patch.setattr(registry, "REFRESH_SECONDS", 0.05)
        patch.setattr(arbiter, "TIMEOUT_SECONDS", 60)  # A busy host must not look like a failure.
        limits = {"request_mb": 1}
        with local_cluster(text_model, tenants=tenants, models=models, limits=limits) as cluster:
            yield cluster


@pytest.fixture(scope="module")
def second(first):
    model = first.replica("gateway")
    replica = Replica(model.settings, model.pool_id, model.pool, first.launcher.directory)
    first.run(replica.start("127.0.0.1"))
    client = Client(replica.status().address, replica.services[0].http_port)
    with client.channel:
        eventually(lambda: client.status().ready)
        yield client
    first.run(replica.stop(drain=False))


def test_requests_at_once_are_limited_across_gateways(first, second):
    with paused(first.service("lm").runner, "step"):
        calls = [
            gateway.generate.future(question("Hi", max_tokens=1), metadata=bearer("at-once"))
            for gateway in [first, second] * 10
        ]
        eventually(lambda: sum(call.done() for call in calls) == 15)
        assert "tenants.at-once.limits.requests)" in post(second, "at-once").text
    refused = [call for call in calls if call.exception()]
    assert [call.code() for call in refused] == [grpc.StatusCode.RESOURCE_EXHAUSTED] * 15
    assert dict(refused[0].trailing_metadata())["x-ratelimit-remaining-requests"] == "0"
    assert isinstance(typed_error(refused[0]), OverloadedError)
    eventually(lambda: post(second, "at-once").is_success)


def test_requests_a_minute_are_limited_across_unevenly_used_gateways(first, second):
    replies = [post(gateway, "requests") for gateway in [first] * 8 + [second] * 3 + [first]]
    assert [reply.status_code for reply in replies] == [200] * 10 + [429] * 2
    remaining = [int(reply.headers["x-ratelimit-remaining-requests"]) for reply in replies]
    assert remaining == [9, 8, 7, 6, 5, 4, 3, 2, 1, 0, 0, 0]
    assert replies[-1].json()["error"]["code"] == "rate_limit_exceeded"
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 61
    assert post(first, "free").is_success


def test_tokens_used_at_one_gateway_count_at_the_other(first, second):
    assert post(first, "tokens", max_tokens=50, ignore_eos=True).is_success
    # A request that is refused for a field uses no tokens.
    eventually(lambda: post(second, "tokens", top_p=2).status_code == 429)
    assert "tokens_per_minute" in post(second, "tokens").text


def test_another_tenants_model_is_neither_listed_nor_usable(first):
    def get(path, tenant="narrow"):
        return httpx.get(first.url + path, headers=bearer(tenant), verify=False)

    def listed(tenant):
        return [card["id"] for card in get("/v1/models", tenant).json()["data"]]

    def kserve_call(method, request):
        call = first.channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
        return call.future(request.SerializeToString(), metadata=bearer("narrow"))

    assert listed("free") == ["tiny", "second"]
    assert listed("narrow") == ["second"]
    assert listed("nothing") == []
    assert post(first, "narrow", model="").json()["model"] == "second"
    assert "tiny" not in post(first, "narrow", model="unknown").text
    refused = [get("/v1/models/tiny"), get("/tokenizer_info?model=tiny")]
    refused += [post(first, "narrow"), post(first, "narrow", "/v1/messages")]
    refused += [post(first, "nothing", model="")]
    assert {reply.status_code for reply in refused} == {404}

    describe = first.inference.GetModelInfo
    assert describe(api.GetModelInfoRequest(), metadata=bearer("narrow")).models == ["second"]
    request = question("Hi")
    request.model = "tiny"
    name = kserve.ModelName(name="tiny")
    calls = [first.generate.future(request, metadata=bearer("narrow"))]
    calls += [describe.future(api.GetModelInfoRequest(model="tiny"), metadata=bearer("narrow"))]
    calls += [kserve_call("ModelMetadata", name)]
    assert {call.code() for call in calls} == {grpc.StatusCode.NOT_FOUND}
    assert not kserve.BoolResponse.FromString(kserve_call("ModelReady", name).result()).value


def test_work_carries_its_tenants_weight_and_no_better_than_its_best_priority(first):
    async def share_of(priority):
        calls = first.service("gateway").gateway.calls
        async with calls.begin(dict(bearer("free"))) as call:
            return call._share(priority)

    shares = [first.run(share_of(priority)) for priority in (-9, -1, 4)]
    assert [share.priority for share in shares] == [-2, -1, 4]
    assert {(share.tenant, share.weight) for share in shares} == {("free", 3)}


def test_one_tenants_silent_grpc_calls_leave_another_a_turn_to_be_read(first, monkeypatch):
    intake = first.service("gateway").gateway.calls.intake
    monkeypatch.setattr(intake, "limits", intake.limits.model_copy(update={"buffered_mb": 4}))
    monkeypatch.setattr(reader, "TURN_SECONDS", 3600)
    never = threading.Event()
    method = first.channel.stream_unary("/triptych.v1.Inference/Generate")
    silent = [method.future(iter(never.wait, True), metadata=bearer("narrow")) for _ in range(4)]
    try:
        eventually(lambda: first.gauge("buffered_bytes") >= 4 * OVERHEAD_BYTES)
        first.generate(question("Hi", max_tokens=1), metadata=bearer("free"), timeout=60)
    finally:
        for call in silent:
            call.cancel()
        never.set()


def test_a_tenant_keeps_its_own_caches_when_its_key_is_replaced(first, folder):
    def is_cached(tenant):
        request = question("A long shared opening. " * 4, max_tokens=1)
        return first.generate(request, metadata=bearer(tenant)).usage.cached_tokens > 0

    assert not is_cached("renewed")
    (folder / "renewed").write_text(key_of("next"))
    eventually(lambda: post(first, "renewed").status_code == 401)
    assert is_cached("next")
    assert not is_cached("free")
    shown = httpx.get(f"{first.url}/metrics").text + str(first.status())
    assert "renewed" in shown
    assert "SECRET" not in shown


@pytest.mark.parametrize(
    ("tenant", "is_chunked", "status"),
    [("free", False, 413), ("free", True, 413), ("", False, 401)],
)
def test_a_client_that_reads_only_after_sending_gets_its_refusal(first, tenant, is_chunked, status):
    headers = dict(bearer(tenant), connection="close")
    if not is_chunked:
        headers["content-length"] = str(32 * MB)
    connection = http.client.HTTPConnection("127.0.0.1", httpx.URL(first.url).port)
    with contextlib.closing(connection):
        connection.request("POST", "/v1/chat/completions", [b" " * MB] * 32, headers)
        response = connection.getresponse()
        assert response.status == status
        assert b"error" in response.read()


def test_only_so_much_of_a_refused_body_is_discarded(first, monkeypatch):
    monkeypatch.setattr(unread_body, "EXTRA_BYTES", MB)
    with socket.create_connection(("127.0.0.1", httpx.URL(first.url).port)) as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 401"
        with pytest.raises(ConnectionError):
            for _ in range(128):
                connection.sendall(bytes(MB))
