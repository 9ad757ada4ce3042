"""Finds loops in what a model has written."""

import re

import numpy as np

from triptych.protos.v1 import inference_pb2 as api

# Ordinary text compresses by about 1.5, and reaches Whisper's 2.4 only with more copies than this.
VERBATIM_SHARE = 0.3
SENTENCE_END = re.compile("[.?!\u3002\uff1f\uff01]")  # The last three are those of CJK scripts.


def repeats_verbatim(text: str) -> bool:
    """Whether much of a short text is copies: of a whole sentence, or of what stands just before.

    Announcements that differ in a name or a number compress as well as a loop does, but are none.
    """
    sentences = [sentence.strip() for sentence in SENTENCE_END.split(text)]
    uncopied = re.sub(r"(.{1,200}?)\1+", r"\1", "".join(dict.fromkeys(sentences)))
    return len(uncopied) < (1 - VERBATIM_SHARE) * sum(map(len, sentences))


class RepetitionDetector:
    """Says when an answer ends in `min_count` copies of one pattern of tokens, as vLLM does.

    A token costs a few vector operations over the pattern sizes, however long the answer is.
    """

    def __init__(self, options: api.RepetitionDetection) -> None:
        self._smallest = max(1, options.min_pattern_size)
        sizes = np.arange(self._smallest, options.max_pattern_size + 1, dtype=np.int64)
        self._recent = np.full(options.max_pattern_size, -1, np.int32)  # The latest is first.
        # For each size, how many of the last tokens each equal the token that far before them.
        self._matched = np.zeros(len(sizes), np.int32)
        self._needed = sizes * (options.min_count - 1)

    def add(self, token: int) -> bool:
        """Takes the answer's next token, and returns whether the answer now ends in a loop."""
        self._matched += 1
        self._matched *= self._recent[self._smallest - 1 :] == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool(np.count_nonzero(self._matched >= self._needed))
