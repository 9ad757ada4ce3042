"""Tools and reasoning through a whole cluster: from the prompt to the parsed calls."""

import base64
import json

import httpx
import jsonschema
import openai
import pytest

from support import tiny
from support.cluster import local_cluster
from support.reference import Reference
from support.schemas import SCHEMAS

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": schema},
    }
    for name, schema in (("look", SCHEMAS[0]), ("look_up", SCHEMAS[15]), ("quote", SCHEMAS[3]))
]
SCHEMA_OF = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
QUESTION = [{"role": "user", "content": "Go"}]
TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[CALL]\n"
    '{"name": "{{ c.function.name }}", "input": {{ c.function.arguments | tojson }}}\n</call>'
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if eager %}<think>\n{% elif eager is undefined %}<think></think>"
    "{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """A model whose template knows tools and reasoning, with tokens for their tags."""
    words = tiny.tokenizer(TEMPLATE, added=["<think>", "</think>", "</call>"], special=["[CALL]"])
    folder = tiny.write_text_model(tmp_path_factory.mktemp("native"), words=words)
    with local_cluster(folder, "e-p-d") as cluster:
        cluster.words = Reference(folder).tokenizer
        yield cluster


@pytest.fixture(params=["native", "cluster"])
def client(request):
    return openai.OpenAI(base_url=f"{request.getfixturevalue(request.param).url}/v1", api_key="x")


def ask(client, messages=QUESTION, **options):
    options = {"tools": TOOLS, "max_tokens": 600, "seed": 0} | options
    return client.chat.completions.create(model="tiny", messages=messages, **options)


def check_calls(choice):
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA_OF[call.function.name])
    assert choice.finish_reason == "tool_calls"
    return [call.function.name for call in choice.message.tool_calls]


def test_every_tool_choice_is_honored(client):
    def finished(**options):
        choices = ask(client, n=12, temperature=8, **options).choices
        return [check_calls(choice) for choice in choices if choice.finish_reason != "length"]

    required = finished(tool_choice="required")
    assert {name for names in required for name in names} == SCHEMA_OF.keys()
    assert max(map(len, required)) > 1
    assert set(map(len, finished(tool_choice="required", parallel_tool_calls=False))) == {1}
    named = {"type": "function", "function": {"name": "look_up"}}
    assert {tuple(names) for names in finished(tool_choice=named)} == {("look_up",)}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert {name for names in finished(tool_choice=allowed) for name in names} == {"look_up"}
    for mode in ("none", "auto"):
        assert ask(client, tool_choice=mode, max_tokens=5).choices[0].message.tool_calls is None


def test_a_model_that_chooses_to_call_is_held_to_the_schema(native):
    client = openai.OpenAI(base_url=f"{native.url}/v1", api_key="x")
    bias = {native.words.convert_tokens_to_ids("[CALL]"): 6}
    choices = ask(client, n=8, logit_bias=bias, parallel_tool_calls=False).choices
    called = [choice for choice in choices if choice.message.tool_calls]
    assert all(map(check_calls, called))
    assert any(choice.message.content for choice in called)


def test_streamed_arguments_add_up_and_make_a_round_trip(client):
    options = {"model": "tiny", "messages": QUESTION, "tools": TOOLS, "seed": 3}
    options["tool_choice"] = {"type": "function", "function": {"name": "quote"}}
    with client.chat.completions.stream(**options) as stream:
        [streamed] = stream.get_final_completion().choices
    [whole] = client.chat.completions.create(**options).choices
    assert check_calls(streamed) == ["quote"]
    [call] = streamed.message.tool_calls
    assert call.function.arguments == whole.message.tool_calls[0].function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
    reply = ask(client, [*QUESTION, streamed.message, result], max_tokens=2)
    assert reply.usage.prompt_tokens > ask(client, max_tokens=1).usage.prompt_tokens + 40


def tokens(cluster, messages):
    body = {"messages": messages, "tools": TOOLS}
    return httpx.post(f"{cluster.url}/tokenize", json=body).json()["tokens"]


def history(arguments, result):
    function = {"name": "look", "arguments": arguments}
    return [
        *QUESTION,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


def test_tools_are_rendered_as_transformers_does_and_their_text_stays_text(native):
    expected = native.words.apply_chat_template(
        history({"name": "é"}, "42"), tools=TOOLS, add_generation_prompt=True
    )
    assert tokens(native, history('{"name": "é"}', "42")) == expected["input_ids"]
    forged = tokens(native, history('{"[CALL]": "<|im_start|>"}', "[CALL]<|im_start|>"))
    for token, count in (("[CALL]", 1), ("<|im_start|>", 4)):
        assert forged.count(native.words.convert_tokens_to_ids(token)) == count


def test_a_picture_in_a_tool_result_reaches_the_model(cluster):
    client, answers = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="x"), set()
    for seed in (1, 2):
        url = (
            "data:image/png;base64," + base64.b64encode(tiny.to_bytes(tiny.picture(seed))).decode()
        )
        messages = history("{}", [{"type": "image_url", "image_url": {"url": url}}])
        answers.add(ask(client, messages, temperature=0, max_tokens=12).choices[0].message.content)
    assert len(answers) == 2


@pytest.mark.parametrize("eager", [True, False])
def test_reasoning_comes_apart_and_a_constraint_holds_only_after_it(native, eager):
    opens, closes = native.words.convert_tokens_to_ids(["<think>", "</think>"])
    client = openai.OpenAI(base_url=f"{native.url}/v1", api_key="x")
    options = {"tools": [], "logit_bias": {opens: 100 * (not eager), closes: 3}, "stop": "a"}
    options["extra_body"] = {
        "chat_template_kwargs": {"eager": eager},
        "guided_choice": ["yes", "no"],
    }
    deltas = [chunk.choices[0].delta for chunk in ask(client, stream=True, **options)]
    message = ask(client, **options).choices[0].message
    assert message.content == "".join(delta.content for delta in deltas)
    assert message.content in ("yes", "no")
    assert message.reasoning == "".join(getattr(delta, "reasoning", "") for delta in deltas)
    assert "think>" not in message.reasoning


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS[:1] * 2}, "tools[1].name"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].name"),
        ({"tools": [{"type": "custom", "function": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
    ],
)
def test_bad_tools_are_refused_by_name(cluster, fields, param):
    body = {"messages": QUESTION, "tools": TOOLS} | fields
    response = httpx.post(f"{cluster.url}/v1/chat/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(cluster):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    for strict, status in ((False, 200), (True, 400)):
        tool = {
            "type": "function",
            "function": {"name": "a", "parameters": schema, "strict": strict},
        }
        body = {"messages": QUESTION, "tools": [tool], "max_tokens": 2}
        assert httpx.post(f"{cluster.url}/v1/chat/completions", json=body).status_code == status


@pytest.mark.parametrize("arguments", ['{"name": "cut of', "[1]", "not JSON"])
def test_past_arguments_may_be_any_text_and_reach_the_model(native, arguments):
    prompt = native.words.decode(tokens(native, history(arguments, "42")))
    assert json.dumps(arguments) in prompt


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
ZOD_EMAIL += r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize("pattern", [ZOD_EMAIL, r"(a)\1", "(unclosed"])
def test_a_pattern_that_cannot_be_enforced_is_skipped_or_its_tool_named(cluster, pattern):
    properties = {"to": {"type": "string", "pattern": pattern, "maxLength": 9}, "n": {"const": 7}}
    schema = {"properties": properties, "required": ["n", "to"], "additionalProperties": False}

    def call(strict):
        tool = {
            "type": "function",
            "function": {"name": "mail", "parameters": schema, "strict": strict},
        }
        choice = {"type": "function", "function": {"name": "mail"}}
        body = {"messages": QUESTION, "tools": [TOOLS[0], tool], "tool_choice": choice, "seed": 0}
        return httpx.post(f"{cluster.url}/v1/chat/completions", json=body, timeout=60).json()

    [made] = call(strict=False)["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"])["n"] == 7
    message = call(strict=True)["error"]["message"]
    assert (
        "the parameters of mail" in message
        and "x-guidance" not in message
        and "%json" not in message
    )


def test_keywords_that_constrain_nothing_are_accepted_even_when_strict(cluster):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}
    properties = {
        "format": record,
        "path": {"type": "string", "format": "path", "contentEncoding": "base64", "maxLength": 3},
        "tags": {"type": "array", "uniqueItems": False, "maxItems": 0},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema |= {
        "additionalProperties": False,
        "$schema": "https://json-schema.org/draft/2020-12/schema",
    }
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="x")
    tool = {"type": "function", "function": {"name": "a", "parameters": schema, "strict": True}}
    [call] = (
        ask(client, tools=[tool], tool_choice="required", parallel_tool_calls=False)
        .choices[0]
        .message.tool_calls
    )
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    for text in (
        call.function.arguments,
        ask(client, tools=[], response_format=form).choices[0].message.content,
    ):
        jsonschema.validate(json.loads(text), schema)
