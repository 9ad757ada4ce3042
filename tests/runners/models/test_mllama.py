"""What follows from tokens not seeing the pictures that come after them."""

from support.cluster import chat, local_cluster
from support.reference import assert_matches
from support.tiny import picture

TEXT = "What is in it? 12 red rockets. " * 6


def test_the_text_before_a_picture_is_shared_with_any_other_picture(family_model):
    folder, reference = family_model("mllama")
    chats = [[("user", [TEXT, *pictures])] for pictures in ([], [picture(1)], [picture(2, 9, 9)])]
    with local_cluster(folder, "e-p-d") as cluster:
        responses = [cluster.generate(chat(turns, logprobs=True, min_tokens=12)) for turns in chats]
    for turns, response in zip(chats, responses, strict=True):
        assert_matches(response, reference.greedy(turns, 12, min_new_tokens=12))
    text_tokens = len(reference.tokenizer.encode(TEXT, add_special_tokens=False))
    assert all(r.usage.cached_tokens > text_tokens - 16 > 0 for r in responses[1:])
