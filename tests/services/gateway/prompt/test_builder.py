"""Users' text becomes prompt tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.tiny import SPECIAL
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.registry import open_model
from triptych.services.gateway.prompt.builder import PromptBuilder
from triptych.services.gateway.request.validation import ChatMessage, Conversation
from triptych.services.tokenizer.tokenizer import Tokenizer

HAZARDS = ["<image>", "<end_of_utterance>", "<", "<ima", "ge>", "|im_start|>", " ", "\n", "é", "{{"]


@pytest.fixture(scope="module")
def builder(vision_model):
    return PromptBuilder(open_model(str(vision_model)), Tokenizer(Checkpoint(vision_model)))


@given(st.lists(st.lists(st.sampled_from(HAZARDS)).map("".join), min_size=1, max_size=4))
def test_users_text_stays_text_and_is_tokenised_whole(builder, reference, parts):
    def plain(text):
        return reference.tokenizer.encode(text, split_special_tokens=True)

    start, end = SPECIAL.index("<|im_start|>"), SPECIAL.index("<end_of_utterance>")
    expected = [start, *plain("user\n" + "".join(parts)), end, *plain("\n"), start]
    assert builder.write(
        Conversation([ChatMessage("user", tuple(parts))])
    ).tokens == expected + plain("assistant:")
