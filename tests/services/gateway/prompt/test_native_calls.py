"""Tags, bare keys, channels and end tokens through a whole cluster."""

import json

import jsonschema
import openai
import pytest

from support import chat_templates, tiny
from support.cluster import local_cluster
from support.schemas import SCHEMAS

SCHEMA_OF = {"look": SCHEMAS[1], "look_up": SCHEMAS[8], "draw": SCHEMAS[15]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in SCHEMA_OF.items()
]
QUESTION = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module", params=["function tags", "bare keys"])
def served(request, tmp_path_factory):
    """The config names one end token, the tokenizer another, and a template may write a third."""
    words = chat_templates.words(chat_templates.TEMPLATES[request.param])
    folder = tiny.write_text_model(tmp_path_factory.mktemp("calls"), words=words, eos_token_id=0)
    with local_cluster(folder) as cluster:
        cluster.words, cluster.name = words, request.param
        cluster.client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="x")
        yield cluster


def ask(served, messages=QUESTION, favour=None, **options):
    bias = {served.words.convert_tokens_to_ids(t): by for t, by in (favour or {}).items()}
    options = {"model": "tiny", "max_tokens": 200, "seed": 0, "logit_bias": bias} | options
    return served.client.chat.completions.create(messages=messages, **options)


def test_every_end_token_ends_an_answer_and_a_grammar(served):
    ends = ["<|endoftext|>", chat_templates.END] + ["<turn|>"] * (served.name == "bare keys")
    for end in ends:
        for extra in ({}, {"guided_regex": "a*"}):
            reply = ask(served, favour={end: 100}, extra_body=extra)
            assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def test_calls_fit_their_schemas_and_go_back_as_transformers_writes_them(served):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    choices = ask(served, n=6, temperature=8, favour={"<|channel>": -100}, **options).choices
    for choice in choices:
        [call] = choice.message.tool_calls
        arguments = json.loads(call.function.arguments)
        jsonschema.validate(arguments, SCHEMA_OF[call.function.name])
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
    reply = ask(served, [*QUESTION, choice.message, result], tools=TOOLS, max_tokens=1)
    made = [{"function": {"name": call.function.name, "arguments": arguments}}]
    history = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": made}, result]
    expected = served.words.apply_chat_template(history, TOOLS, add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(expected["input_ids"])


def test_a_model_may_reason_in_its_channel_and_then_choose_to_call(served):
    favour = {"<|channel>": 100, "<channel|>": 4, "<|tool_call>": 50, "<tool_call>": 50}
    options = {"tools": TOOLS, "parallel_tool_calls": False, "favour": favour}
    message = ask(served, **options).choices[0].message
    [call] = message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA_OF[call.function.name])
    reasoning = getattr(message, "reasoning", None) or ""
    assert bool(reasoning) == (served.name == "bare keys")
    assert "thought" not in reasoning and "channel" not in reasoning and not message.content
    deltas = [chunk.choices[0].delta for chunk in ask(served, stream=True, **options)]
    pieces = [each.function.arguments or "" for d in deltas for each in d.tool_calls or ()]
    assert "".join(pieces) == call.function.arguments
