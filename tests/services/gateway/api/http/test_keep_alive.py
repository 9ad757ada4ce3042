"""A stream that has nothing to say yet still sends its headers, and then signs of life."""

import asyncio
import contextlib

import anthropic
import httpx
import openai
import pytest

from support import tiny
from support.cluster import local_cluster, paused
from triptych.services.gateway.api.http import call
from triptych.services.gateway.api.http.exchange import GenerationExchange
from triptych.services.gateway.call import Call
from triptych.services.gateway.request.errors import unavailable

GO = [{"role": "user", "content": "Go"}]
COMMENT = [": keep-alive", ""]
ROUTES = {
    "/v1/chat/completions": ({"messages": GO, "max_tokens": 3}, COMMENT, "data: [DONE]"),
    "/v1/completions": ({"prompt": "Go", "max_tokens": 3}, COMMENT, "data: [DONE]"),
    "/v1/responses": ({"input": "Go", "max_output_tokens": 3}, COMMENT, "response.incomplete"),
    "/v1/messages": (
        {"messages": GO, "max_tokens": 3},
        ["event: ping", 'data: {"type":"ping"}', ""],
        "message_stop",
    ),
}


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(call, "KEEP_ALIVE_SECONDS", 0.02)


def rest_after_a_stall(runner, signal, url, **request):
    """Holds the runner until two signals have come, and returns the rest of the stream."""
    with contextlib.ExitStack() as stall:
        stall.enter_context(paused(runner, "step"))
        with httpx.stream("POST", url, timeout=20, **request) as response:
            assert response.status_code == 200
            assert response.headers["content-type"].startswith("text/event-stream")
            lines = response.iter_lines()
            assert [next(lines) for _ in signal * 2] == signal * 2
            stall.close()
            return "\n".join(lines).strip()


@pytest.mark.parametrize("path", ROUTES)
def test_a_stream_is_kept_alive_through_a_long_prefill(cluster, often, path):
    body, signal, ending = ROUTES[path]
    body = body | {"stream": True, "temperature": 0}
    runner = cluster.service("prefill").runner
    rest = rest_after_a_stall(runner, signal, cluster.url + path, json=body)
    assert ending in rest.splitlines()[-1]


def test_a_transcription_is_kept_alive(often):
    form = {"data": {"stream": "true"}, "files": {"file": tiny.to_wav(tiny.sound(0, 1))}}
    with local_cluster("openai/whisper-tiny", "epd") as own:
        url = f"{own.url}/v1/audio/transcriptions"
        rest = rest_after_a_stall(own.service("lm").runner, COMMENT, url, **form)
    assert "transcript.text.done" in rest


def test_tokens_that_are_held_back_end_no_silence(cluster, often, monkeypatch):
    async def stream(exchange, result, send):
        while True:
            await send(b"", True)
            await asyncio.sleep(0)

    monkeypatch.setattr(GenerationExchange, "stream", stream)
    body = {"prompt": "Go", "stream": True}
    with httpx.stream("POST", f"{cluster.url}/v1/completions", json=body, timeout=20) as response:
        assert next(response.iter_lines()) == COMMENT[0]


@pytest.mark.parametrize("path", ROUTES)
def test_an_error_that_is_known_at_once_keeps_its_status(cluster, path):
    body = ROUTES[path][0] | {"stream": True}
    assert httpx.post(cluster.url + path, json=body | {"top_p": 2}).status_code == 400
    assert httpx.post(cluster.url + path, json=body | {"model": "other"}).status_code == 404


def test_sdks_raise_an_error_that_follows_a_keep_alive(cluster, often, monkeypatch):
    async def wait_and_fail(*_):
        await asyncio.sleep(0.2)
        raise unavailable("no replica")

    monkeypatch.setattr(Call, "run", wait_and_fail)
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="key", max_retries=0)
    chunks = client.chat.completions.create(model="tiny", messages=GO, stream=True)
    with pytest.raises(openai.APIError, match="no replica"):
        list(chunks)
    with client.responses.stream(model="tiny", input="Go") as events:
        assert list(events)[-1].response.error.message == "no replica"
    client = anthropic.Anthropic(base_url=cluster.url, api_key="key", max_retries=0)
    events = client.messages.create(model="tiny", messages=GO, max_tokens=1, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="no replica"):
        list(events)
