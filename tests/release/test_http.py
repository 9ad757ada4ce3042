"""The released HTTP routes: their keys, the fields that they take and give, and their errors."""

import base64
import json

import pytest

from .checkpoint import picture
from .facts import DATA, assert_kept, pinned, shape
from .processes import ADMIN_KEY, API_KEY, MODEL, bearer

KEYS = {"none": "wrong", "api": API_KEY, "admin": ADMIN_KEY}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def image_part(url=None):
    url = url or f"data:image/png;base64,{base64.b64encode(picture()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def chat(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]}


def events(response):
    *chunks, end = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert response.headers["content-type"].startswith("text/event-stream") and end == "[DONE]"
    return [*map(json.loads, chunks)]


def outcome(response):
    """Anthropic's routes name an error by its type, and the others by its code."""
    error = response.json()["error"]
    is_anthropic = response.url.path.startswith("/v1/messages")
    return response.status_code, error["type" if is_anthropic else "code"]


@pytest.mark.parametrize("route", pinned("http-routes.txt"))
def test_a_route_answers_under_its_key(apart, route):
    """A POST has no body, so it is refused by the route itself, and not as an unknown route."""
    method, path, key = route.split()
    response = apart.http.request(method, path, headers=bearer(KEYS[key]))
    if method == "GET":
        assert response.status_code == 200
    else:
        assert outcome(response) in ((400, "invalid_request"), (400, "invalid_request_error"))
    for other in KEYS.keys() - {key, "admin"} if key != "none" else ():
        refusal = apart.http.request(method, path, headers=bearer(KEYS[other]))
        assert outcome(refusal) in ((401, "invalid_api_key"), (401, "authentication_error"))


def test_every_field_of_a_response_is_kept(apart, adapter):
    def post(path, body, key=API_KEY):
        response = apart.http.post(path, json=body, headers=bearer(key))
        assert response.status_code == 200, response.text
        return events(response) if body.get("stream") else response.json()

    short = {"model": MODEL, "max_tokens": 2, "ignore_eos": True}
    question = chat(image_part()) | short | {"logprobs": True, "top_logprobs": 2}
    prompt = short | {"prompt": "Once"}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    lora = {"lora_name": "by-route", "lora_path": str(adapter)}
    scored = post(TEXT, prompt | {"logprobs": 1})
    assert len(scored["choices"][0]["logprobs"].pop("top_logprobs")) == 2  # Its keys are tokens.
    bodies = {
        CHAT: post(CHAT, question),
        f"{CHAT} streamed": post(CHAT, question | stream),
        TEXT: scored,
        f"{TEXT} streamed": post(TEXT, prompt | stream),
        "/tokenize": post("/tokenize", chat()),
        "/encode": post("/encode", {"content": [image_part()], "return_embeddings": True}),
        "/v1/load_lora_adapter": post("/v1/load_lora_adapter", lora, ADMIN_KEY),
        "/v1/models": apart.http.get("/v1/models").json(),
        "/v1/models/NAME": apart.http.get("/v1/models/by-route").json(),
        "/v1/unload_lora_adapter": post("/v1/unload_lora_adapter", lora, ADMIN_KEY),
        "error": apart.http.post(TEXT, json=prompt | {"top_p": 2}).json(),
    }
    for path in ("/health", "/health/live", "/health/ready", "/health/accepting"):
        bodies[path] = apart.http.get(path).json()
    facts = (f"{name} {fact}" for name, body in bodies.items() for fact in shape(body))
    assert_kept("http-responses.txt", facts)


def test_every_field_of_a_request_is_still_accepted(apart):
    for path, bodies in json.loads((DATA / "http-requests.json").read_text()).items():
        base = {CHAT: chat(), TEXT: {"prompt": "Once"}}.get(path, {})
        for body in bodies:
            limit = {"max_tokens": 2} if base else {}
            response = apart.http.post(path, json=base | limit | body)
            assert response.status_code == 200, (path, body, response.text)


def test_the_fields_for_other_tasks_are_read_before_this_model_refuses_the_task(apart):
    """An unknown field would be refused first, by its name."""
    form = {
        "model": MODEL,
        "language": "en",
        "prompt": "Hello",
        "response_format": "verbose_json",
        "temperature": "0",
        "seed": "1",
        "stream": "false",
        "timestamp_granularities[]": "segment",
    }
    body = {"input": ["a"], "encoding_format": "base64", "dimensions": 8}
    responses = [
        apart.http.post("/v1/embeddings", json=body | {"truncate_prompt_tokens": -1}),
        apart.http.post("/v1/audio/transcriptions", data=form, files={"file": b"sound"}),
        apart.http.post("/v1/audio/translations", data=form, files={"file": b"sound"}),
    ]
    assert [(r.status_code, r.json()["error"]["param"]) for r in responses] == [(400, "model")] * 3


def test_a_text_completion_has_16_tokens_by_default(apart):
    body = apart.http.post(TEXT, json={"prompt": [65, 66], "ignore_eos": True}).json()
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (2, 16)
    assert (body["object"], body["choices"][0]["finish_reason"]) == ("text_completion", "length")


@pytest.mark.parametrize(
    ("body", "status", "code", "param"),
    [
        (chat() | {"top_p": 2}, 400, "invalid_request", "top_p"),
        (chat(image_part("data:;base64,AAAA")), 400, "invalid_media", "messages[0].content[0]"),
        (chat({"type": "text", "text": "a" * 2000}), 400, "context_length_exceeded", "messages"),
        (chat() | {"model": "another"}, 404, "model_not_found", "model"),
    ],
)
def test_an_error_keeps_its_status_and_code(apart, body, status, code, param):
    response = apart.http.post(CHAT, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (status, code, param)


def test_a_lost_handle_is_named_by_its_place(apart):
    handle = (DATA / "handle.txt").read_text().strip()
    body = chat(image_part(handle)) | {"cache_salt": "under which nothing was encoded"}
    response = apart.http.post(CHAT, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (404, "media_not_found")
    assert error["missing_media"] == [0]
