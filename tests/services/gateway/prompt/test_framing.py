import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from support import retrieval
from triptych.runners.models.registry import open_model
from triptych.services.gateway.prompt.framing import TextTokenizer, longest_first


@given(st.integers(1, 40), st.integers(0, 40), st.integers(2, 60))
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(first, second, room):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pair = words.encode("a " * first), words.encode("b " * second)
    words.enable_truncation(room)
    ids = words.post_process(*pair).ids
    assert longest_first(first, second, room) == (ids.count(0), ids.count(1))


@pytest.fixture
def unigram(tmp_path):
    (theirs := retrieval.unigram_tokenizer()).save_pretrained(tmp_path)
    retrieval.add_pooling(retrieval.write_encoder(tmp_path, "XLMRoberta"))
    retrieval.update_json(tmp_path, "sentence_bert_config.json", do_lower_case=True)
    return TextTokenizer(open_model(str(tmp_path))), theirs


def test_frames_and_lower_case(unigram):
    ours, theirs = unigram
    first, second = (ours.encode(text)[0] for text in ("A Cat", "和 dog"))
    assert ours.single.around(first)[0] == theirs("a cat").input_ids
    assert ours.pair.around(first, second)[0] == theirs("a cat", "和 dog").input_ids
    assert ours.prompt_length("cat:") == len(theirs("cat:").input_ids) - 1


@pytest.mark.parametrize("text", ["a</s><pad>b", "<mask> <s>"])
def test_only_the_prompt_can_write_a_unigram_vocabularys_special_tokens(unigram, text):
    ours, theirs = unigram
    first, *rest = ours.encode(text, "</s>")[0]
    assert first == theirs.sep_token_id
    assert theirs.decode(rest, skip_special_tokens=True) == text
