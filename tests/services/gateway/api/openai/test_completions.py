import base64
import json

import httpx
import openai
import pytest

from support import tiny
from support.cluster import chat, question

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def image_part(url, detail="auto"):
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


@pytest.mark.parametrize("detail", ["low", "high"])
def test_openai_clients_get_what_grpc_clients_get(cluster, client, detail):
    file = tiny.to_bytes(tiny.picture(2))
    turns = [("system", ["Be brief."]), ("user", [file, "What?"])]
    expected = cluster.generate(chat(turns, detail == "low", temperature=1, seed=3, logprobs=True))
    url = "data:image/jpeg;base64," + base64.b64encode(file).decode()
    body = {
        "model": "tiny",
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {
                "role": "user",
                "content": [image_part(url, detail), {"type": "text", "text": "What?"}],
            },
        ],
        "max_completion_tokens": 12,
        "seed": 3,
        "n": 1,
        "top_p": None,
        "frequency_penalty": 0,
    }
    whole = client.chat.completions.create(**body, logprobs=True, top_logprobs=2)
    assert whole.choices[0].message.content == expected.choices[0].text
    assert whole.usage.prompt_tokens == expected.usage.prompt_tokens
    assert whole.usage.prompt_tokens_details.cached_tokens > 0
    for token, same in zip(
        whole.choices[0].logprobs.content, expected.choices[0].logprobs, strict=True
    ):
        assert (token.logprob, bytes(token.bytes)) == (same.chosen.logprob, same.chosen.token)
        assert len(token.top_logprobs) == 2

    options = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**body, stream=True, stream_options=options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.choices[0].text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"seed": 10**20}, 400, "seed"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_p": -1}, 400, "top_p"),
        ({"n": 0}, 400, "n"),
        ({"audio": {}}, 400, "audio"),
        ({"chat_template_kwargs": {"messages": "x"}}, 400, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"a": ["x"]}}, 400, "chat_template_kwargs"),
        ({"presence_penalty": 2.5}, 400, "presence_penalty"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"1": 101}}, 400, "logit_bias"),
        ({"stop_token_ids": [99999]}, 400, "stop_token_ids"),
        ({"model": "other"}, 404, "model"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, None),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [image_part("http://localhost:9/a")]}]},
            400,
            "messages[0].content[0]",
        ),
    ],
)
def test_bad_requests_name_their_field(cluster, change, status, param, stream):
    body = json.dumps({"model": "tiny", "messages": HELLO, "stream": stream} | change)
    response = httpx.post(f"{cluster.url}/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


@pytest.mark.parametrize("body", ["", "{", "[]", "[" * 100_000])
def test_bad_json_is_a_client_error(cluster, body):
    response = httpx.post(f"{cluster.url}/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")


def test_models_health_and_metrics(cluster, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    assert [httpx.get(f"{cluster.url}/health/{x}").status_code for x in ("live", "ready")] == [
        200
    ] * 2
    before = cluster.metric("encoded_units_total")
    usage = cluster.generate(question(tiny.picture(77))).usage
    assert cluster.metric("encoded_units_total") - before == usage.encoded_units == 7


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://site.example"},
        {"origin": "null"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
    ],
)
def test_another_sites_page_cannot_use_an_open_server(cluster, headers):
    assert (
        httpx.post(f"{cluster.url}/v1/chat/completions", json={}, headers=headers).status_code
        == 403
    )
    assert httpx.get(f"{cluster.url}/admin/status", headers=headers).status_code == 403
    assert httpx.get(f"{cluster.url}/admin/status", headers={"origin": cluster.url}).is_success
