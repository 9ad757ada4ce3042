"""Sampled tokens become an answer's text, in memory that is linear in its length."""

import json

import psutil
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support import tiny
from triptych.protos.internal.lm_pb2 import SampledToken
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.gateway.output.processor import OutputProcessor, StopStringChecker
from triptych.services.gateway.prompt.syntax import PLAIN_SYNTAX
from triptych.services.gateway.request.output_format import THINK_TAGS, OutputFormat
from triptych.services.tokenizer.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(vision_model):
    return Tokenizer(Checkpoint(vision_model))


def answer_text(tokenizer, tokens, stops=()):
    output, pieces = OutputProcessor(tokenizer, len(tokens), (), stops, False), []
    for token in tokens:
        output.add(SampledToken(id=token))
        pieces.append(output.take_delta(api.Choice()).text)
    return pieces


@given(st.lists(st.integers(0, 339), min_size=1, max_size=30))
def test_any_tokens_read_as_the_tokenizer_reads_them(tokenizer, reference, tokens):
    expected = reference.tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(answer_text(tokenizer, tokens)) == expected


def test_no_character_is_broken_and_no_stop_leaks(tokenizer):
    pieces = answer_text(tokenizer, tokenizer.encode("火箭🚀 up 终 终点 more"), ["终点"])
    assert "".join(pieces) == "火箭🚀 up 终 "


@given(
    st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3)
)
def test_stops_do_not_depend_on_how_text_is_split(pieces, stops):
    text, checker, shown = "".join(pieces), StopStringChecker(stops), ""
    for piece in pieces:
        shown += "" if checker.stopped else checker.add(piece)
    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert shown + checker.held == (text[: min(hits)[1]] if hits else text)
    assert bool(checker.stopped) == bool(hits)


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a"]
    words = transformers.LlamaTokenizer({p: i for i, p in enumerate(pieces)}, [("▁", "a")])
    words.save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    tokenizer, text = Tokenizer(Checkpoint(tmp_path)), "a b🚀</s>a<s> a"
    tokens = tokenizer.encode(text)
    assert tokens == words.encode(text, add_special_tokens=False)
    assert "".join(answer_text(tokenizer, tokens)) == words.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def word_tokenizer(tmp_path_factory):
    """A tokenizer in which "rockets" is one token."""
    folder = tmp_path_factory.mktemp("words")
    tiny.tokenizer(added=["rockets"]).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return Tokenizer(Checkpoint(folder))


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize(
    ("opening", "read"),
    [
        ("", lambda delta: delta.text),
        ("<think>", lambda delta: delta.reasoning),
        ('<tool_call>{"name": "f", "arguments": {"a": "', lambda d: d.tool_calls[0].arguments),
    ],
    ids=["text", "reasoning", "arguments"],
)
def test_an_unread_answer_takes_little_memory(word_tokenizer, opening, read, logprobs):
    """A whole response and a slow reader's stream both leave the output untaken."""
    output_format = OutputFormat(THINK_TAGS, tool_call_syntax=PLAIN_SYNTAX, tool_names=["f"])
    output = OutputProcessor(word_tokenizer, 20_000, (), (), logprobs, output_format=output_format)
    for token in word_tokenizer.encode(opening):
        output.add(SampledToken(id=token))
    output.take_delta(api.Choice())
    [word] = word_tokenizer.encode("rockets")
    before = psutil.Process().memory_info().rss
    for _ in range(16_000):
        output.add(SampledToken(id=word, top_ids=[word] * 5, top_logprobs=[-1.0] * 5))
    delta = output.take_delta(api.Choice())
    assert psutil.Process().memory_info().rss - before < 40 << 20
    assert read(delta) == "rockets" * 16_000
    assert len(delta.logprobs) == 16_000 * logprobs
