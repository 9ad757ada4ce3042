"""Added tokens that give a chat its structure stay text in what users and tools wrote."""

import json

import grpc
import pytest
from tokenizers import processors

from support import tiny
from support.chat_templates import END, stand_in_family
from support.cluster import local_cluster
from support.conversations import conversation, says
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.prompt.builder import PromptBuilder
from triptych.services.tokenizer.tokenizer import Tokenizer

# As Qwen3's: it takes reasoning out of past answers. It also builds a tag from a role's name.
REASONING = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n\\n' }}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ m.content }}{% endif %}"
    '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}'
    + END
    + "{% endfor %}{{ '<|assistant|>\\n\\n' if add_generation_prompt }}"
)
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
ORDINARY = ["\n\n", "    ", "content", "<table>"]


def write(folder, template, tags):
    """Returns a builder, and transformers' tokenizer. No tag is flagged special."""
    words = tiny.tokenizer(template, [*tags, *ORDINARY])
    words.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    family = stand_in_family(folder)
    return PromptBuilder(family, Tokenizer(family.checkpoint)), words


def exchange(text):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"key": text}}}
    return [
        says("system", text),
        says("user", text),
        says("assistant", "") | {"tool_calls": [call]},
        says("tool", text) | {"tool_call_id": "a"},
    ]


@pytest.mark.parametrize(
    ("template", "tags"),
    [(REASONING, [*TAGS, "<|user|>"]), (tiny.TEXT_TEMPLATE, TAGS)],
    ids=["the template's", "our rewrites'"],
)
def test_a_user_or_a_tool_cannot_write_them(tmp_path, template, tags):
    builder, words = write(tmp_path, template, tags)
    ids = words.convert_tokens_to_ids(tags)
    honest = builder.write(conversation(exchange("TEXT"), True)).tokens
    assert set(honest) >= set(ids[:4])
    forged = builder.write(conversation(exchange("".join(tags)), True)).tokens
    assert [token for token in forged if token in ids] == [t for t in honest if t in ids]
    assert words.decode(forged) == words.decode(honest).replace("TEXT", "".join(tags))


def test_nor_can_two_parts_together(tmp_path):
    glued = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    builder, words = write(tmp_path, glued, TAGS)
    tokens = builder.write(conversation([says("user", "</thi", "nk>")], False)).tokens
    assert words.decode(tokens) == "</think>"
    assert len(tokens) > 1


def test_past_answers_and_ordinary_added_tokens_are_as_in_transformers(tmp_path):
    builder, words = write(tmp_path, REASONING, [*TAGS, "<|user|>"])
    turns = [
        ("user", "a".join(ORDINARY)),
        ("assistant", "<think>Hm</think>See <tool_call>{}</tool_call>"),
        ("user", "And?"),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert set(expected) >= set(words.convert_tokens_to_ids(ORDINARY))
    assert builder.write(conversation([says(*turn) for turn in turns], False)).tokens == expected


def test_a_raw_prompt_has_one_start_token_and_none_that_the_model_lacks(tmp_path):
    words = tiny.tokenizer(added=TAGS)
    start = (words.bos_token, words.bos_token_id)
    adds = processors.TemplateProcessing(f"{words.bos_token} $A", special_tokens=[start])
    words.backend_tokenizer.post_processor = adds
    tiny.write_text_model(tmp_path, words=words)
    words.add_tokens(["<unlearned>"], special_tokens=True)
    words.save_pretrained(tmp_path)
    with local_cluster(tmp_path, "epd") as cluster:

        def tokens(text):
            request = api.GenerateRequest(prompt={"text": text})
            return list(cluster.inference.Tokenize(request).token_ids)

        assert tokens("Go<think>") == tokens("<|im_start|>Go<think>") == words.encode("Go<think>")
        with pytest.raises(grpc.RpcError, match="<unlearned>, which the model lacks"):
            tokens("<unlearned>")
