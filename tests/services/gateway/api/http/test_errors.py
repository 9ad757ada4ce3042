"""What a client is told of a body that is not valid, and of a route that is not there."""

import json
import random
import re

import httpx
import pytest

from triptych.services.gateway.api.http.bodies import read_body
from triptych.services.gateway.api.routes import POST_ROUTES
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.request.refusal import Refusal

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
MESSAGES = "/v1/messages"
PICTURE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


def saying(content):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


VALID = {
    CHAT: saying([{"type": "image_url", "image_url": "data:,"}])
    | {"stop": "a", "tool_choice": "auto", "logit_bias": {"1": 1}, "guided_json": {}},
    TEXT: {"prompt": [1, 2], "stream": True},
    MESSAGES: saying([PICTURE]) | {"system": "Hi"},
    "/v1/responses": {"input": [{"role": "user", "content": "Hi"}], "temperature": 1},
    "/v1/embeddings": {"input": ["a", "b"]},
    "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}]},
    "/score": {"queries": {"text": "a"}, "documents": ["b", {"image": "c"}]},
}


def refusal(path, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with pytest.raises(RequestError) as raised:
        read_body(POST_ROUTES[path].body, data)
    return raised.value


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"temperature": "hot"}, "temperature: must be a number, not 'hot'"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens: must be at least 1, not 0"),
        (CHAT, {"messages": None}, "messages: is required"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]: must be an object, not 'Hi'"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role: is required"),
        (CHAT, saying(5), "messages[0].content: must be a string or a list, not 5"),
        (CHAT, {"guided_json": 5}, "guided_json: must be an object or a string, not 5"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias: each key must be an integer, not 'a'"),
        (CHAT, {"best_of": 2}, "best_of: is not supported"),
        (
            CHAT,
            {"tool_choice": "any"},
            "tool_choice: must be function, allowed_tools, auto, none or required, not 'any'",
        ),
        (TEXT, {"prompt": 5}, "prompt: must be a string or a list, not 5"),
        (TEXT, {"prompt": [1, "a"]}, "prompt[1]: must be an integer, not 'a'"),
        (TEXT, {"prompt": [[1], [2, -1]]}, "prompt[1][1]: must be at least 0, not -1"),
        (TEXT, {"prompt": ["a", {}]}, "prompt[1]: must be a string or a list, not an object"),
        (
            MESSAGES,
            saying([{"type": "image", "source": {"type": "url", "url": []}}]),
            "messages[0].content[0].source.url: must be a string, not an empty list",
        ),
        (CHAT, {"seed": "x" * 999}, "seed: must be an integer, not a string of 999 characters"),
        (CHAT, {"seed": "sk-abc"}, "seed: must be an integer, not a string of 6 characters"),
        (CHAT, {"cache_salt": 1234}, "cache_salt: must be a string, not a number"),
    ],
)
def test_an_error_has_the_requests_own_field_and_value(path, fields, message):
    assert str(refusal(path, VALID[path] | fields)) == message


def test_a_body_that_is_no_object_is_named():
    assert str(refusal(CHAT, [1, 2])) == "the body must be an object, not a list of 2"
    assert str(refusal(CHAT, b'{"a": ')).startswith("the body is not JSON: EOF")


def places(value, path=""):
    """Yields each holder, key and path within a JSON value."""
    for key in range(len(value)) if isinstance(value, list) else value:
        own = f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}"
        yield value, key, own
        if isinstance(value[key], list | dict):
            yield from places(value[key], own)


@pytest.mark.parametrize("path", VALID)
def test_any_error_names_a_field_of_the_request_and_logs_no_text(path):
    draw = random.Random(0)
    wrong = ["it's private", -1, 1.5, 10**50, True, [], {}, [[]], ["private"], {"type": 1}, [None]]
    refused = 0
    for _ in range(300):
        body = json.loads(json.dumps(VALID[path]))
        holder, key, _ = draw.choice(list(places(body)))
        holder[key] = draw.choice(wrong)
        try:
            read_body(POST_ROUTES[path].body, json.dumps(body).encode())
        except RequestError as error:
            refused += 1
            field = error.field
            if str(error).endswith("is required"):
                field = field.rpartition(".")[0]
            assert field in ["", *(own[1:] for _, _, own in places(body))], (body, error)
            assert not re.search(r"valid,|Input|instance", str(error)), (body, error)
            assert "private" not in Refusal.of(error).cause
    assert refused > 100


@pytest.mark.parametrize(
    ("method", "path", "status", "nearest"),
    [
        ("POST", "/chat/completions", 404, "POST /v1/chat/completions"),
        ("POST", "/v1/v1/messages", 404, "POST /v1/messages"),
        ("GET", "/models", 404, "GET /v1/models"),
        ("GET", "/v1/embeddings", 405, "POST /v1/embeddings"),
    ],
)
def test_an_unknown_route_lists_the_nearest(cluster, method, path, status, nearest):
    reply = httpx.request(method, cluster.url + path)
    assert reply.status_code == status
    message = reply.json()["error"]["message"]
    assert message.startswith(f"there is no {method} '{path}'; the nearest are {nearest}, ")
