"""Our shapes against OpenAI's: its package's types, and its OpenAPI file if that is at hand."""

import json
import os
from pathlib import Path

import httpx
import jsonschema
import pytest
from openai.types import Completion, Model, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params

from support.schemas import SCHEMAS

CHAT = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 80, "seed": 1}
TOOL = {"type": "function", "function": {"name": "look", "parameters": SCHEMAS[0]}}
CALLING = CHAT | {"tools": [TOOL], "tool_choice": "required", "logprobs": True, "top_logprobs": 2}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def replies(cluster):
    """Each with its type in the package, and the name of its schema."""

    def post(route, body):
        return httpx.post(f"{cluster.url}/v1/{route}", json=body, timeout=60)

    found = [(httpx.get(f"{cluster.url}/v1/models/tiny").json(), Model, "Model")]
    found.append((post("chat/completions", CHAT | {"n": 0}).json(), None, "ErrorResponse"))
    text = post("completions", {"prompt": "Go", "logprobs": 2}).json()
    found.append((text, Completion, "CreateCompletionResponse"))
    for body in (CHAT, CALLING):
        whole = post("chat/completions", body).json()
        found.append((whole, ChatCompletion, "CreateChatCompletionResponse"))
        events = post("chat/completions", body | STREAMED).text.split("\n\n")[:-2]
        chunks = (json.loads(event.removeprefix("data: ")) for event in events)
        found += [(c, ChatCompletionChunk, "CreateChatCompletionStreamResponse") for c in chunks]
    return found


def test_replies_are_of_the_packages_types(replies):
    for reply, kind, _ in replies:
        assert kind is None or kind.model_validate_json(json.dumps(reply), strict=True)


def test_replies_follow_the_specification(replies):
    path = os.environ.get("OPENAI_SPEC") or pytest.skip("OPENAI_SPEC names no openapi.json")

    def with_nulls(node):
        """It still has the `nullable` of OpenAPI 3.0."""
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    components = json.loads(Path(path).read_text(), object_hook=with_nulls)["components"]
    for reply, _, name in replies:
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        assert not [
            error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(reply)
        ]


@pytest.mark.parametrize(
    ("route", "body", "params"),
    [
        ("chat/completions", CHAT, chat_params),
        ("completions", {"prompt": "Go"}, completion_create_params),
    ],
)
def test_no_parameter_of_openais_is_ignored(cluster, route, body, params):
    labels = {"user", "metadata", "safety_identifier", "prompt_cache_key", "store"}
    labels |= {"prompt_cache_retention", "prompt_cache_options"}
    for name in params.CompletionCreateParamsBase.__annotations__.keys() - labels:
        response = httpx.post(f"{cluster.url}/v1/{route}", json=body | {name: [[[]], [0.5]]})
        assert response.json()["error"]["param"].startswith(name)
