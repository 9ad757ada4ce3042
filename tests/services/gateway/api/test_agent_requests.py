"""What coding agents send to /v1/responses and /v1/messages, and what the model is then shown."""

import json
import re

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support import scripted_model
from support.cluster import local_cluster
from support.scripted_model import call
from triptych.services.gateway.prompt.builder import PromptBuilder

CONTEXT = 1024
PATCH = '*** Begin\n+"é"\n'
LONG_NAME = "n" * 64
GO = [{"role": "user", "content": "Go"}]
SCHEMA = {"type": "object", "properties": {"what": {"type": "string"}}}
FIND = {"type": "function", "name": "find", "description": "Finds a note.", "parameters": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX = {
    "model": "tiny",
    "store": False,
    "tools": [
        FIND,
        {"type": "namespace", "name": "notes", "description": "A notebook.", "tools": [FIND]},
        {"type": "custom", "name": "patch", "description": "Edits a file.", "format": GRAMMAR},
        {"type": "web_search", "external_web_access": False},
    ],
    "reasoning": {"summary": "auto"},
    "include": ["reasoning.encrypted_content"],
}
TOOL = {"name": "find", "input_schema": SCHEMA}
BODIES = {
    "/v1/responses": {"input": "Go", "max_output_tokens": 1},
    "/v1/messages": {"messages": GO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": GO},
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    answers = [call("notes.find", what="keys"), call("patch", input=PATCH), "All done."]
    model = scripted_model.write(tmp_path_factory.mktemp("scripted"), answers, CONTEXT)
    with local_cluster(model, "epd") as own:
        yield own


def post(cluster, path, **fields):
    return httpx.post(cluster.url + path, json=BODIES[path] | fields, timeout=60)


@pytest.fixture
def shown(scripted, monkeypatch):
    """Sends a request, and gives the text of its prompt."""
    prompts = []

    def write(*arguments, real=PromptBuilder.write):
        prompts.append(real(*arguments))
        return prompts[-1]

    def send(path, **fields):
        response = post(scripted, path, **fields)
        assert response.status_code == 200, response.text
        body = {"tokens": prompts[-1].tokens}
        return httpx.post(f"{scripted.url}/detokenize", json=body).json()["prompt"]

    monkeypatch.setattr(PromptBuilder, "write", write)
    return send


@pytest.mark.parametrize("streams", [False, True])
def test_namespaced_and_custom_calls_come_back_in_their_forms(scripted, shown, streams):
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="key", max_retries=0)
    options = CODEX | {"extra_body": {"client_metadata": {"turn_id": "1"}}}

    def answer(history):
        if not streams:
            raw = client.responses.with_raw_response.create(input=history, **options)
            return Response.model_validate_json(raw.text).output[0]
        adapter = pydantic.TypeAdapter(ResponseStreamEvent)
        stream = client.responses.create(input=history, stream=True, **options)
        events = [adapter.validate_python(event.to_dict()) for event in stream]
        [item] = events[-1].response.output
        assert events[-2].item == item
        if item.type == "custom_tool_call":
            deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
            assert "".join(deltas) == events[-3].input == item.input
        return item

    found = answer(GO)
    assert (found.type, found.namespace, found.name) == ("function_call", "notes", "find")
    assert json.loads(found.arguments) == {"what": "keys"}
    result = {"type": "function_call_output", "call_id": found.call_id, "output": "On the desk"}
    history = [*GO, found.to_dict(), result]
    patched = answer(history)
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "Patched"}
    history += [patched.to_dict(), result]
    assert answer(history).content[0].text == "All done."

    prompt = shown("/v1/responses", input=history, **CODEX)
    for text in (
        *(r"A notebook.\nFinds a note.", "Edits a file.", GRAMMAR["definition"]),
        *(call("notes.find", what="keys"), json.dumps(PATCH, ensure_ascii=False), "Patched"),
    ):
        assert text in prompt
    assert "web_search" not in prompt


def test_a_choice_finds_tools_of_every_form(cluster):
    digits = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|none"}
    custom = {"type": "custom", "name": LONG_NAME, "format": digits}
    space = {"type": "namespace", "name": "notes", "description": "", "tools": [custom]}
    added = {"type": "additional_tools", "role": "developer", "tools": [space]}
    for choice in (
        {"type": "custom", "name": LONG_NAME},
        {"type": "allowed_tools", "mode": "required", "tools": [space, {"type": "web_search"}]},
    ):
        fields = {"tool_choice": choice, "max_output_tokens": 300, "parallel_tool_calls": False}
        reply = post(cluster, "/v1/responses", input=[added, *GO], tools=[FIND], seed=1, **fields)
        [item] = reply.json()["output"]
        assert (item["namespace"], item["name"]) == ("notes", LONG_NAME)
        assert re.fullmatch(digits["definition"], item["input"])


def test_claude_codes_request_is_answered_without_its_billing_line(shown):
    def prompt(*system):
        return shown(
            "/v1/messages",
            max_tokens=32_000,
            system=[{"type": "text", "text": text} for text in system],
            tools=[TOOL | {"defer_loading": True}],
            tool_choice={"type": "none"},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )

    billing = "x-anthropic-billing-header: cc_version=1; cch=4f2a1;"
    assert prompt(billing, "Be brief.") == prompt(f"{billing}\nBe brief.") == prompt("Be brief.")
    assert "Be brief." in prompt(billing, "Be brief.")


def test_max_tokens_is_cut_and_a_long_prompt_is_refused_in_anthropics_words(scripted):
    def ask(length, **fields):
        messages = [{"role": "user", "content": "7" * (length - overhead)}]
        return post(scripted, "/v1/messages", messages=messages, **fields)

    counted = post(scripted, "/v1/messages/count_tokens", messages=[{**GO[0], "content": "7"}])
    overhead = counted.json()["input_tokens"] - 1
    cut = ask(CONTEXT - 1, max_tokens=32_000)
    assert cut.json().get("stop_reason") == "model_context_window_exceeded"
    assert "model_context_window_exceeded" in ask(CONTEXT - 1, max_tokens=9, stream=True).text
    assert ask(CONTEXT - 2, max_tokens=1).json()["stop_reason"] == "max_tokens"
    assert ask(CONTEXT - 9, max_tokens=32_000).json()["stop_reason"] == "end_turn"
    for length, maximum in ((CONTEXT + 50, CONTEXT), (CONTEXT, CONTEXT - 1)):
        refused = ask(length, stream=True)
        assert refused.status_code == 400
        message = refused.json()["error"]["message"]
        assert message == f"prompt is too long: {length} tokens > {maximum} maximum"
    assert ask(CONTEXT * 200).json()["error"]["message"].startswith("prompt is too long: ")


@pytest.mark.parametrize("path", BODIES)
def test_unknown_fields_are_ignored_and_counted_without_their_names(scripted, shown, path):
    name = f'ignored_fields_total{{route="{path}"}}'
    before = scripted.metric(name)
    no_ops = {"n": 1, "frequency_penalty": 0, "stop": [], "metadata": {}, "unset": None}
    assert shown(path, next_months_field={"a": 1}, another=0, **no_ops) == shown(path)
    assert scripted.metric(name) == before + 2
    assert "next_months_field" not in httpx.get(f"{scripted.url}/metrics").text


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("/v1/responses", "truncation", "auto"),
        ("/v1/responses", "top_logprobs", 2),
        ("/v1/responses", "include", ["message.output_text.logprobs"]),
        ("/v1/responses", "max_tokens", 5),
        ("/v1/responses", "response_format", {"type": "json_object"}),
        ("/v1/messages", "seed", 0),
        ("/v1/messages", "chat_template_kwargs", {"enable_thinking": False}),
        ("/v1/messages", "mcp_servers", [{"type": "url"}]),
        ("/v1/messages", "thread", {"type": "continue", "previous_message_id": "msg_1"}),
        ("/v1/messages", "context_management", {"edits": [{"type": "compact_20260112"}]}),
        ("/v1/messages", "tools", [{"type": "web_search_20250305", "name": "web_search"}]),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(scripted, path, name, value):
    response = post(scripted, path, **{name: value})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(name)


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(**fields):
    used = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "a", "content": "No disk"} | fields
    return [*GO, {"role": "assistant", "content": [used]}, user(block)]


def system(content, **fields):
    return {"role": "system", "content": content} | fields


TEXT = [{"type": "text", "text": "Body"}]
LABELS = {"type": "document", "title": "Lease", "context": "Expired"}
DOCUMENT = LABELS | {"source": {"type": "text", "data": "Body"}}
SEARCH_RESULT = {"type": "search_result", "title": "Lease", "source": "files/7", "content": TEXT}
HEADED = r"Title: Lease\nContext: Expired\s+Body"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (result(is_error=True), r"Error:\sNo disk"),
        (result(status="failed"), r"Error:\sNo disk"),
        (result(status="running"), r"Still running:\sNo disk"),
        (result(status="completed"), r"<tool_response>\s*No disk"),
        (result(content=[{"type": "tool_reference", "tool_name": "grep"}]), "grep is available"),
        (result(content=[DOCUMENT]), HEADED),
        ([user(DOCUMENT)], HEADED),
        ([user(LABELS | {"source": {"type": "content", "content": TEXT}})], HEADED),
        ([user(SEARCH_RESULT)], r"Title: Lease\nSource: files/7\s+Body"),
    ],
)
def test_what_a_block_says_beside_its_content_reaches_the_model(shown, messages, expected):
    assert re.search(expected, shown("/v1/messages", messages=messages))


def test_a_system_message_can_expire(shown):
    messages = [*GO, system("Hurry.", clear_at="next_user_message")]
    assert "Hurry." in shown("/v1/messages", messages=messages)
    assert "Hurry." not in shown("/v1/messages", messages=[*messages, *GO])


def test_tools_have_their_examples_and_can_be_withdrawn(shown):
    def change(kind):
        return system([{"type": kind, "tool": {"type": "tool_reference", "name": "find"}}])

    tools = [TOOL | {"input_examples": [{"what": "my keys"}]}]
    assert "my keys" in shown("/v1/messages", tools=tools)
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    assert shown("/v1/messages", tools=[*tools, hosted]) == shown("/v1/messages", tools=tools)
    messages = [*GO, change("tool_removal")]
    assert shown("/v1/messages", tools=tools, messages=messages) == shown("/v1/messages")
    messages.append(change("tool_addition"))
    assert "my keys" in shown("/v1/messages", tools=tools, messages=messages)
