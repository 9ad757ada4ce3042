"""How a request is counted when the gateway fails, and when its client leaves."""

import contextlib
import json
import logging
import socket
import threading

import grpc
import httpx
import pytest
from grpc_status import rpc_status

from support.cluster import eventually, paused, question
from triptych.protos.internal import kserve_pb2 as kserve
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai.completions import ChatCompletion
from triptych.services.gateway.pipeline.generation import Generation
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.request import validation

SECRET = "text for the log alone"
CHAT = {"messages": [{"role": "user", "content": "Go"}], "ignore_eos": True, "max_tokens": 12}
INFERENCE, KSERVE = "/triptych.v1.Inference/", "/inference.GRPCInferenceService/"


def infer_request(max_tokens=12, stream=False):
    parameters = json.dumps({"max_tokens": max_tokens, "ignore_eos": True}).encode()
    inputs = [
        {"name": "text_input", "datatype": "BYTES", "contents": {"strings": [b"Go"]}},
        {"name": "sampling_parameters", "datatype": "BYTES", "contents": {"strings": [parameters]}},
        {"name": "stream", "datatype": "BOOL", "contents": {"flags": [stream]}},
    ]
    return kserve.InferRequest(model_name="tiny", id="7", inputs=inputs).SerializeToString()


LONG_REQUESTS = {
    INFERENCE + "Generate": question("Go", max_tokens=2000).SerializeToString(),
    INFERENCE + "GenerateStream": question("Go", max_tokens=2000).SerializeToString(),
    KSERVE + "ModelInfer": infer_request(2000),
    KSERVE + "ModelStreamInfer": infer_request(2000, stream=True),
}


@pytest.fixture
def errors():
    """The errors that the gateway and its two servers log."""
    records, handler = [], logging.Handler(logging.ERROR)
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("triptych", "grpc", "uvicorn", "asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    yield records
    for logger in loggers:
        logger.removeHandler(handler)


@contextlib.contextmanager
def counted_as(cluster, outcome, requests=1):
    names = ("requests_total", f'requests_total{{outcome="{outcome}"}}')
    total, matching = map(cluster.metric, names)
    yield
    eventually(lambda: cluster.metric(names[0]) == total + requests)
    assert cluster.metric(names[1]) == matching + requests
    assert last_request(cluster)["outcome"] == outcome


def last_request(cluster):
    return httpx.get(f"{cluster.url}/admin/status").json()["recent"][0]


def failing(kind=ValueError):
    def fail(*_):
        raise kind(SECRET)

    return fail


def assert_reported_once(cluster, message, errors):
    request_id = last_request(cluster)["request_id"]
    assert message == f"the gateway failed; its log has request {request_id}"
    [record] = errors
    assert (record.fields, str(record.exc_info[1])) == ({"request_id": request_id}, SECRET)


def post(cluster, **fields):
    return httpx.post(f"{cluster.url}/v1/chat/completions", json=CHAT | fields, timeout=60)


@pytest.mark.parametrize(
    ("owner", "name", "kind"),
    [
        (validation, "validate", ValueError),
        (validation, "validate", TimeoutError),
        (Generation, "_start_message", ValueError),
        (ChatCompletion, "whole", ValueError),
    ],
)
def test_a_failure_over_http_is_internal(cluster, errors, monkeypatch, owner, name, kind):
    monkeypatch.setattr(owner, name, failing(kind))
    with counted_as(cluster, "internal"):
        response = post(cluster)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (500, "internal", "server_error")
    assert_reported_once(cluster, error["message"], errors)


def test_an_answer_that_is_not_json_is_internal(cluster, monkeypatch):
    monkeypatch.setattr(ChatCompletion, "whole", lambda *_: {"logprob": float("nan")})
    with counted_as(cluster, "internal"):
        assert post(cluster).json()["error"]["code"] == "internal"


def test_a_failure_within_an_http_stream_is_its_last_event(cluster, errors, monkeypatch):
    def fail_next_time(stream, real=ResponseStream.next_delta):
        stream.next_delta = failing()
        return real(stream)

    monkeypatch.setattr(ResponseStream, "next_delta", fail_next_time)
    with counted_as(cluster, "internal"):
        *_, event, end = post(cluster, stream=True, max_tokens=2000).text.strip().split("\n\n")
    error = json.loads(event.removeprefix("data: "))["error"]
    assert (error["code"], end) == ("internal", "data: [DONE]")
    assert_reported_once(cluster, error["message"], errors)


@pytest.mark.parametrize("method", list(LONG_REQUESTS)[:3])
def test_a_failure_over_grpc_is_internal(cluster, errors, monkeypatch, method):
    monkeypatch.setattr(validation, "validate", failing())
    with counted_as(cluster, "internal"), pytest.raises(grpc.RpcError) as caught:
        list(cluster.channel.unary_stream(method)(LONG_REQUESTS[method]))
    assert caught.value.code() is grpc.StatusCode.INTERNAL
    status, detail = rpc_status.from_call(caught.value), api.ErrorDetail()
    assert status.details[0].Unpack(detail) and detail.reason == detail.REASON_INTERNAL
    assert_reported_once(cluster, status.message, errors)


def test_a_failure_does_not_end_a_kserve_stream(cluster, errors, monkeypatch):
    monkeypatch.setattr(validation, "validate", failing())
    infer = cluster.channel.unary_stream(KSERVE + "ModelStreamInfer")
    with counted_as(cluster, "internal"):
        [reply] = map(kserve.StreamResponse.FromString, infer(infer_request()))
    assert reply.response.id == "7"
    assert_reported_once(cluster, reply.error_message, errors)


@pytest.mark.parametrize("stage", ["sending", "waiting", "reading"])
def test_an_http_client_that_leaves_is_cancelled(cluster, errors, stage):
    body = json.dumps(CHAT | {"stream": True, "max_tokens": 2000}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    pause = paused(cluster.service("prefill").runner, "step")
    with (
        pause if stage == "waiting" else contextlib.nullcontext(),
        counted_as(cluster, "cancelled"),
        socket.create_connection(("127.0.0.1", httpx.URL(cluster.url).port)) as connection,
    ):
        connection.sendall(head.encode() + (body[:9] if stage == "sending" else body))
        eventually(lambda: cluster.gauge("buffered_bytes"))
        if stage == "reading":
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert not errors


@pytest.mark.parametrize("method", [*list(LONG_REQUESTS)[:3], INFERENCE + "TranscribeStream"])
def test_a_grpc_client_that_leaves_before_its_message_is_cancelled(cluster, errors, method):
    gateway, never = cluster.service("gateway"), threading.Event()
    with counted_as(cluster, "cancelled", 20):
        for _ in range(20):  # The end of the read races with the handler's cancellation.
            call = cluster.channel.stream_stream(method)(iter(never.wait, True))
            eventually(gateway.busy)
            call.cancel()
            eventually(lambda: not gateway.busy())
    never.set()
    assert not errors


@pytest.mark.parametrize("method", LONG_REQUESTS)
def test_a_grpc_client_that_leaves_while_it_waits_is_cancelled(cluster, errors, method):
    runner = cluster.service("prefill").runner
    with paused(runner, "step") as entered, counted_as(cluster, "cancelled"):
        call = cluster.channel.unary_stream(method)(LONG_REQUESTS[method])
        assert entered.wait(60)
        call.cancel()
    assert not errors


@pytest.mark.parametrize("method", list(LONG_REQUESTS)[1::2])
def test_a_grpc_client_that_leaves_during_a_write_is_cancelled(
    cluster, errors, monkeypatch, method
):
    async def endless(_):
        return api.GenerateResponse(choices=[{"text": "word " * 10_000}])

    monkeypatch.setattr(ResponseStream, "next_delta", endless)
    with counted_as(cluster, "cancelled", 20):
        for _ in range(20):  # The write's failure races with the handler's cancellation.
            call = cluster.channel.unary_stream(method)(LONG_REQUESTS[method])
            next(call)
            call.cancel()
    assert not [record for record in errors if record.name.startswith("triptych")]


def test_a_grpc_call_that_ends_with_no_message_is_invalid(cluster):
    with counted_as(cluster, "invalid_request"), pytest.raises(grpc.RpcError, match="no request"):
        cluster.channel.stream_unary(INFERENCE + "Generate")(iter(()))
