"""The tokens that a checkpoint's generation config keeps out of every answer."""

from collections.abc import Sequence
from dataclasses import replace

from triptych.runners.interface.request import NO_END
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.loading.checkpoint import Checkpoint


class Suppression:
    """Applies `suppress_tokens`, `begin_suppress_tokens` and `bad_words_ids`, like transformers."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        config = checkpoint.read_json("generation_config.json")
        ends = [[token] for token in checkpoint.end_tokens()]
        words = [word for word in config.get("bad_words_ids") or () if word and word not in ends]
        words += [[token] for token in config.get("suppress_tokens") or ()]
        words = [word for word in words if 0 <= min(word) <= max(word) < vocab_size]
        self._tokens = [word[0] for word in words if len(word) == 1]
        self._phrases = [word for word in words if len(word) > 1]
        first = config.get("begin_suppress_tokens") or ()
        self._first_tokens = [token for token in first if 0 <= token < vocab_size]

    def apply(self, params: SamplingParams, prompt: Sequence[int]) -> SamplingParams:
        """Returns `params` with these bans added to the request's own."""
        sequences = [*params.bad_token_sequences, *self._phrases]
        if params.banned_until > params.answer_start:  # min_tokens is using the list of bans.
            sequences += [[token] for token in self._tokens]
        elif self._tokens:  # A GPU applies that list itself, and leaves sequences to the host.
            params = replace(params, banned_token_ids=self._tokens, banned_until=NO_END)
        openings = [[token] for token in self._first_tokens]
        for phrase in self._phrases:  # The prompt may end with the start of one.
            cuts = range(1, len(phrase))
            openings += [phrase[cut:] for cut in cuts if list(prompt[-cut:]) == phrase[:cut]]
        return replace(params, bad_token_sequences=sequences, bad_openings=openings)
