import pytest

from triptych.services.gateway.output.words import group_words


@pytest.mark.parametrize(
    ("tokens", "language", "expected"),
    [
        (
            [b" It", b"'s", b" (", b"rain", b"ing", b").", b" No"],
            "en",
            [(" It's", 0, 2), (" (raining).", 3, 5), (" No", 6, 7)],
        ),
        (
            ["你".encode()[:2], "你".encode()[2:], "好".encode(), "。".encode()],
            "zh",
            [("你", 0, 2), ("好。", 2, 3)],
        ),
    ],
)
def test_tokens_join_into_words_and_punctuation_adds_no_time(tokens, language, expected):
    words = group_words(((token, at, at + 1) for at, token in enumerate(tokens)), language)
    assert [(word.text, word.start_seconds, word.end_seconds) for word in words] == expected
