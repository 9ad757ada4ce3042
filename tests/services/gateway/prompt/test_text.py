"""Users' text into tokens, and tokens into the answer's text."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support.tiny import SPECIAL
from triptych.protos.internal.lm_pb2 import SampledToken
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.registry import open_model
from triptych.services.gateway.output.processor import OutputProcessor, StopStringChecker
from triptych.services.gateway.prompt.builder import PromptBuilder
from triptych.services.gateway.request.validation import ChatMessage, Conversation
from triptych.services.tokenizer.tokenizer import Tokenizer

HAZARDS = ["<image>", "<end_of_utterance>", "<", "<ima", "ge>", "|im_start|>", " ", "\n", "é", "{{"]


@pytest.fixture(scope="module")
def vocabulary(vision_model):
    return Tokenizer(Checkpoint(vision_model))


@pytest.fixture(scope="module")
def writer(vision_model, vocabulary):
    return PromptBuilder(open_model(str(vision_model)), vocabulary)


def answer_text(vocabulary, tokens, stops=()):
    answer, pieces = OutputProcessor(vocabulary, len(tokens), (), stops, False), []
    for token in tokens:
        answer.add(SampledToken(id=token))
        pieces.append(answer.take().text)
    return pieces


@given(st.lists(st.lists(st.sampled_from(HAZARDS)).map("".join), min_size=1, max_size=4))
def test_users_text_stays_text_and_is_tokenised_whole(writer, reference, parts):
    def plain(text):
        return reference.tokenizer.encode(text, split_special_tokens=True)

    start, end = SPECIAL.index("<|im_start|>"), SPECIAL.index("<end_of_utterance>")
    expected = [start, *plain("user\n" + "".join(parts)), end, *plain("\n"), start]
    assert writer.write(
        Conversation([ChatMessage("user", tuple(parts))])
    ).tokens == expected + plain("assistant:")


@given(st.lists(st.integers(0, 339), min_size=1, max_size=30))
def test_any_tokens_read_as_the_tokenizer_reads_them(vocabulary, reference, tokens):
    expected = reference.tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(answer_text(vocabulary, tokens)) == expected


def test_no_character_is_broken_and_no_stop_leaks(vocabulary):
    pieces = answer_text(vocabulary, vocabulary.encode("火箭🚀 up 终 终点 more"), ["终点"])
    assert "".join(pieces) == "火箭🚀 up 终 "


@given(
    st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3)
)
def test_stops_do_not_depend_on_how_text_is_split(pieces, stops):
    text, scanner, shown = "".join(pieces), StopStringChecker(stops), ""
    for piece in pieces:
        shown += "" if scanner.stopped else scanner.add(piece)
    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert shown + scanner.held == (text[: min(hits)[1]] if hits else text)
    assert scanner.stopped == bool(hits)


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a"]
    words = transformers.LlamaTokenizer({p: i for i, p in enumerate(pieces)}, [("▁", "a")])
    words.save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    vocabulary, text = Tokenizer(Checkpoint(tmp_path)), "a b🚀</s>a<s> a"
    tokens = vocabulary.encode(text)
    assert tokens == words.encode(text, add_special_tokens=False)
    assert "".join(answer_text(vocabulary, tokens)) == words.decode(
        tokens, skip_special_tokens=True
    )
