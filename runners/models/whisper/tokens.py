"""Whisper's special tokens: the prompt that selects a task, and the rules for timestamps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint

TIMESTAMP_SECONDS = 0.02


class WhisperTokens:
    """Builds Whisper's prompts, and is the logits processor that enforces its token rules."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config: dict[str, Any] = checkpoint.config | checkpoint.read_json("generation_config.json")
        if "no_timestamps_token_id" not in config:
            raise SetupError("this Whisper's generation_config.json has no no_timestamps_token_id")
        self.start = config["decoder_start_token_id"]
        [self.end] = checkpoint.end_tokens()
        self.languages = {name[2:-2]: id_ for name, id_ in config.get("lang_to_id", {}).items()}
        self._tasks = config.get("task_to_id", {})
        self._previous = config.get("prev_sot_token_id")
        self.no_timestamps: int = config["no_timestamps_token_id"]
        self.first_timestamp = self.no_timestamps + 1
        self.no_speech = self.no_timestamps - 1
        self.alignment_heads: list[tuple[int, int]] = config.get("alignment_heads") or []
        self._suppressed = config.get("suppress_tokens") or []
        self._begin_suppressed = config.get("begin_suppress_tokens") or []
        self._latest_start = config.get("max_initial_timestamp_index")

    def prompt(self, language: str, translate: bool, timed: bool, earlier: list[int]) -> list[int]:
        """Returns the prompt for a task. To detect the language, send `start` alone instead."""
        tokens = [self._previous, *earlier] if earlier and self._previous else []
        tokens.append(self.start)
        if self.languages:
            task = self._tasks["translate" if translate else "transcribe"]
            tokens += [self.languages[language], task]
        return tokens if timed else [*tokens, self.no_timestamps]

    def __call__(
        self, scores: NDArray[np.float32], history: Sequence[int], start: int
    ) -> NDArray[np.float32]:
        if self.languages and history[-1] == self.start:
            known = np.full_like(scores, -np.inf)
            ids = list(self.languages.values())
            known[ids] = scores[ids]
            return known
        scores = scores.copy()
        scores[self._suppressed + self._begin_suppressed * (len(history) == start)] = -np.inf
        if history[start - 1] != self.no_timestamps:
            self._apply_timestamp_rules(scores, history[start:])
        return scores

    def _apply_timestamp_rules(self, scores: NDArray[np.float32], answer: Sequence[int]) -> None:
        """Masks scores so that a segment is text between timestamps, which never decrease."""
        first = self.first_timestamp
        stamps = [token for token in answer if token >= first]
        stamped = bool(answer) and answer[-1] >= first
        closed = stamped and len(answer) > 1 and answer[-2] < first
        scores[self.no_timestamps] = -np.inf
        if not answer:
            scores[:first] = -np.inf
            if self._latest_start is not None:
                scores[first + self._latest_start + 1 :] = -np.inf
        elif stamps:
            scores[first : stamps[-1] + (not closed)] = -np.inf
            if stamped:
                scores[slice(self.end) if closed else slice(first, None)] = -np.inf
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf
