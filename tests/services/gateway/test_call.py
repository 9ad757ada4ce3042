"""A call runs any route's task with no connection, and is recorded as it ends."""

import json

import httpx
import pytest
from PIL import Image

from support.tiny import picture, to_bytes
from triptych.runners.interface.task import Task
from triptych.services.gateway.api.routes import POST_ROUTES
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.tasks.registry import TASKS

GO = [{"role": "user", "content": "Go"}]
GREEDY = {"temperature": 0, "max_tokens": 4}


def answer_without_http(cluster, path, body):
    async def run():
        calls = cluster.service("gateway").gateway.calls
        data = bytearray(json.dumps(body).encode())
        async with calls.begin({}) as call:
            exchange = await POST_ROUTES[path].read(data, "application/json", call.ticket.limits)
            return await exchange.answer(await exchange.start(call))

    return cluster.run(run())


def last_outcome(cluster):
    return cluster.service("gateway").gateway.request_log.recent[0]["outcome"]


def test_every_task_that_a_family_can_list_has_an_entry():
    assert {entry.needs for entry in TASKS} == set(Task)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/chat/completions", {"messages": GO} | GREEDY, "choices"),
        ("/v1/completions", {"prompt": "Go"} | GREEDY, "choices"),
        ("/v1/messages", {"messages": GO} | GREEDY, "content"),
        ("/v1/messages/count_tokens", {"messages": GO}, "input_tokens"),
        ("/tokenize", {"messages": GO}, "tokens"),
        ("/detokenize", {"tokens": [70, 71]}, "prompt"),
    ],
)
def test_a_route_gives_the_same_answer_without_http(cluster, path, body, field):
    answer = answer_without_http(cluster, path, body)
    assert last_outcome(cluster) == "ok"
    assert answer[field] == httpx.post(cluster.url + path, json=body, timeout=60).json()[field]


def test_a_refused_call_is_recorded_and_holds_nothing(cluster):
    with pytest.raises(RequestError, match="top_p"):
        answer_without_http(cluster, "/v1/completions", {"prompt": "Go", "top_p": 2})
    assert last_outcome(cluster) == "invalid_request"
    cluster.assert_idle()


def test_a_gateway_takes_on_new_limits_of_its_own(cluster, monkeypatch):
    gateway = cluster.service("gateway").gateway
    monkeypatch.setattr(gateway.models, "follow", lambda *_: None)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # Decoding sets it.
    limits = gateway.calls.intake.limits
    gateway.follow({}, limits.model_copy(update={"pixels": 100}), "node")
    try:
        response = httpx.post(f"{cluster.url}/preview", content=to_bytes(picture(1)))
    finally:
        gateway.follow({}, limits, "node")
    assert "limits.pixels" in response.json()["error"]["message"]
