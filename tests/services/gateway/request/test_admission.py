import contextlib
import random
import socket
import threading
import time

import grpc
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import oversized
from support.cluster import eventually, local_cluster, paused, question, tokens_of
from support.tiny import picture
from triptych.protos.v1 import inference_pb2_grpc
from triptych.services.config.settings import Limits
from triptych.services.gateway.request.admission import AdmissionControl
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.request.shared_limit import SOLE_TENANT, Claimant

MB = oversized.MB


def post(cluster, content="Hi", **fields):
    body = oversized.body(content, **{"max_tokens": 2} | fields)
    return httpx.post(f"{cluster.url}/v1/chat/completions", content=body, timeout=60)


@contextlib.contextmanager
def raw_request(cluster, length, body=b""):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", httpx.URL(cluster.url).port))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + body)
        yield connection


def test_a_burst_is_answered_or_refused_as_overload(text_model):
    with local_cluster(text_model, limits={"requests": 20}, log_requests=False) as cluster:
        with paused(cluster.service("lm").runner, "step"):
            calls = [cluster.generate.future(question(f"Go {n}")) for n in range(200)]
            eventually(lambda: sum(call.done() for call in calls) == 180)  # While nothing ends.
            refused = post(cluster)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            urgent = cluster.generate.future(question("Now", priority=-1))
            eventually(lambda: cluster.service("gateway").load().requests_running == 21)
        failed = [call for call in calls if call.exception()]
        assert {call.code() for call in failed} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert (len(failed), dict(failed[0].trailing_metadata())["retry-after"]) == (180, "1")
        assert len(tokens_of(urgent.result())) == 12


def test_bytes_are_reserved_before_a_body_is_read(text_model):
    limits = {"buffered_mb": 16, "request_mb": 8, "client_seconds": 5}
    with local_cluster(text_model, limits=limits) as cluster, raw_request(cluster, 8 * MB) as idle:
        eventually(lambda: cluster.gauge("buffered_bytes") > 8 * MB)
        with raw_request(cluster, 8 * MB) as second:
            assert second.recv(12) == b"HTTP/1.1 429"
        assert post(cluster).is_success  # Small requests keep their share.
        assert idle.recv(12) == b"HTTP/1.1 408"


def test_grpc_calls_that_send_nothing_hold_up_nobody_for_long(text_model):
    never = threading.Event()
    with local_cluster(text_model, limits={"buffered_mb": 16, "request_mb": 8}) as cluster:
        method = cluster.channel.stream_unary("/triptych.v1.Inference/Generate")
        idle = [method.future(iter(never.wait, True)) for _ in range(4)]
        assert len(tokens_of(cluster.generate(question("Hi")))) == 12
        eventually(lambda: sum(call.done() for call in idle) == 3)
        assert {call.code() for call in idle if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        for call in idle:
            call.cancel()
        never.set()


def test_a_reader_that_stops_holds_no_kv_and_loses_its_place(text_model):
    options = {"stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = oversized.body("Go", max_tokens=2000, **options)
    with local_cluster(text_model, limits={"client_seconds": 2}) as cluster:
        listener = cluster.service("gateway")._http.servers[0].sockets[0]
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        with raw_request(cluster, len(body), body):
            assert post(cluster).is_success
            eventually(lambda: cluster.metric('requests_total{outcome="timeout"}'))
            cluster.assert_idle()


def test_a_request_ends_at_the_servers_deadline(text_model):
    with local_cluster(text_model, limits={"request_seconds": 1}) as cluster:
        with paused(cluster.service("lm").runner, "step"):
            assert "limits.request_seconds" in post(cluster).json()["error"]["message"]
            assert (
                cluster.generate.future(question("Hi")).code() is grpc.StatusCode.DEADLINE_EXCEEDED
            )
        cluster.assert_idle()


def test_a_slow_call_survives_its_clients_pings(cluster):
    options = [("grpc.keepalive_time_ms", 200), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(cluster.address, options) as channel:
        with paused(cluster.service("prefill").runner, "step"):
            call = inference_pb2_grpc.InferenceStub(channel).Generate.future(question("Slow"))
            time.sleep(4)
        assert len(tokens_of(call.result())) == 12


def test_an_urgent_picture_is_encoded_first(cluster):
    with paused(cluster.service("encoder").runner, "encode"):
        calls = []
        for priority in (1, 0, -1):
            calls.append(
                cluster.generate.future(question(picture(95 + priority), priority=priority))
            )
            eventually(lambda: cluster.gauge("units_queued") == 7 * len(calls))
        queue = cluster.service("gateway").gateway.model.coordinator.dispatcher._queue

        async def priorities():
            return [ticket.account.share.priority for ticket in queue.in_order()]

        # The encoder has two of the first request's units, and one that has overtaken them.
        eventually(lambda: cluster.run(priorities()) == [-1] * 7 + [0] * 6 + [1] * 5)
    assert all(len(tokens_of(call.result())) == 12 for call in calls)


@given(st.lists(st.tuples(st.sampled_from("ersx"), st.integers(0, 9), st.integers(0, 5 * MB))))
def test_any_interleaving_stays_within_bounds_and_gives_all_back(actions):
    admission, held = AdmissionControl(Limits(requests=2, buffered_mb=8, request_mb=4)), []
    for action, which, size in actions:
        with contextlib.suppress(RequestError):
            if action == "e" or not held:
                stack = contextlib.ExitStack()
                held.append((stack, stack.enter_context(admission.enter())))
            elif action == "x":
                held.pop(which % len(held))[0].close()
            elif action == "r":
                held[which % len(held)][1].reserve(size)
            elif not (ticket := held[which % len(held)][1]).choices:
                ticket.start(size % 3 - 1)
        assert admission.bytes <= 8 * MB
        assert admission.running <= 3
    for stack, _ in held:
        stack.close()
    assert (admission.running, admission.bytes) == (0, 0)


def admit(admission, claimant=SOLE_TENANT, *, size=0, priority=0, choices=1):
    """Returns a stack that holds a running request, or None if it is refused."""
    with contextlib.suppress(RequestError), contextlib.ExitStack() as stack:
        ticket = stack.enter_context(admission.enter(claimant))
        ticket.reserve(size)
        ticket.start(priority, choices)
        return stack.pop_all()
    return None


def fill(admission, claimant=SOLE_TENANT, **request):
    return list(iter(lambda: admit(admission, claimant, **request), None))


@pytest.mark.parametrize(
    ("flood", "at_least"),
    [
        ({}, 180),
        ({"priority": -1}, 225),
        ({"choices": 128}, 4),
        ({"size": MB}, 88),
        ({"size": 5 * MB}, 14),
    ],
)
def test_a_lone_tenant_has_nearly_all_and_leaves_room_for_any_request_of_another(flood, at_least):
    admission = AdmissionControl(Limits(requests=200, buffered_mb=100))
    held = fill(admission, Claimant("heavy", 0.9), **flood)
    assert len(held) >= at_least
    light = Claimant("light", 0.1)
    for request in ({}, {"priority": 1}, {"size": 2 * MB}, {"size": 2 * MB}):
        held.append(admit(admission, light, **request))
    assert all(held)


@pytest.mark.parametrize("size", [0, MB])
def test_flooding_tenants_converge_on_their_weights_and_leave_room_for_an_idle_one(size):
    admission = AdmissionControl(Limits(requests=400, buffered_mb=200))
    first = Claimant("first", 0.2)
    second = Claimant("second", 0.6)
    held = []
    choose = random.Random(0)
    for _ in range(2500):
        for claimant in (first, second):  # The one that asks first gains nothing by it.
            held += [(claimant, stack) for stack in fill(admission, claimant, size=size)]
        admit(admission, Claimant("idle", 0.2), size=size).close()
        _, ended = held.pop(choose.randrange(len(held)))
        ended.close()
    assert sum(owner == second for owner, _ in held) / len(held) == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("requests", [8, 128, 256, 512])
def test_requests_with_many_choices_leave_room_for_a_light_one(requests):
    admission = AdmissionControl(Limits(requests=requests))
    held = [admit(admission, choices=128), admit(admission, choices=128)]
    held.append(admit(admission, priority=1))
    if requests > 8:
        held += fill(admission, choices=128)
    assert all(held)
    assert admit(admission)
