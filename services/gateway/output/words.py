"""Groups a transcript's timed tokens into words, as Whisper does."""

import codecs
from collections.abc import Iterable, Iterator

from triptych.protos.v1 import inference_pb2 as api

UNSPACED_LANGUAGES = ("zh", "ja", "th", "lo", "my", "yue")  # Any whole character ends a word.
OPENING_MARKS = "\"'“¿([{-"
CLOSING_MARKS = "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001


def group_words(tokens: Iterable[tuple[bytes, float, float]], language: str) -> list[api.Word]:
    """Takes each token's bytes, start and end. Punctuation joins a word, and adds no time to it."""
    words: list[api.Word] = []
    for piece in _whole_characters(tokens):
        text = piece.text
        last = words[-1] if words else None
        if last and not text.strip(CLOSING_MARKS):
            last.text += text
        elif last and last.text[:1] == " " and not last.text.strip(f" {OPENING_MARKS}"):
            piece.text = last.text + text
            words[-1] = piece
        elif last and not text.startswith(" ") and language not in UNSPACED_LANGUAGES:
            last.text = last.text + text
            last.end_seconds = piece.end_seconds
        else:
            words.append(piece)
    return words


def _whole_characters(tokens: Iterable[tuple[bytes, float, float]]) -> Iterator[api.Word]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = ""
    began = None
    for data, start, end in tokens:
        text = text + decoder.decode(data)
        began = start if began is None else began
        if not decoder.getstate()[0]:
            yield api.Word(text=text, start_seconds=began, end_seconds=end)
            text = ""
            began = None
