"""Declares each sampling option: its type, its bounds and its neutral value."""

import math
import sys
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Literal, get_type_hints


@dataclass(frozen=True)
class Bounds:
    """The values that a client may give an option, ends included. They hold for a map's values."""

    least: float
    most: float
    wording: str = ""

    def __contains__(self, value: float) -> bool:
        return self.least <= value <= self.most

    def __str__(self) -> str:
        return self.wording or f"from {self.least} to {self.most}"


FINITE = Bounds(0, sys.float_info.max, "a finite number, 0 or more")
COUNT_OR_ALL = Bounds(-1, math.inf, "positive, or 0 or -1 for all tokens")
NONZERO_SHARE = Bounds(math.ulp(0), 1, "above 0 and at most 1")
COUNT = Bounds(0, math.inf, "0 or more")
POSITIVE_COUNT = Bounds(1, math.inf, "at least 1")
LOGPROB_COUNT = Bounds(0, 20, "0 to 20")


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are sampled. Each default is neutral: it asks for nothing.

    A field that has the name of one in inference.proto's Sampling is the client's option. By that
    name it is read, checked against its Bounds, and carried to the replica. A sampler that does
    not list a field leaves the rows that use it to the NumPy sampler.
    """

    temperature: Annotated[float, FINITE] = 0.0
    top_k: Annotated[int, COUNT_OR_ALL] = 0  # The gateway turns -1 into 0.
    top_p: Annotated[float, NONZERO_SHARE] = 1.0
    seed: int = 0
    top_logprobs: Annotated[int | None, LOGPROB_COUNT] = None  # None means no logprobs.
    min_p: Annotated[float, Bounds(0, 1)] = 0.0
    presence_penalty: Annotated[float, Bounds(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, Bounds(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, Bounds(0.01, 100)] = 1.0
    logit_bias: Annotated[Mapping[int, float], Bounds(-100, 100)] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # If any, no other token is sampled.
    prompt_logprobs: Annotated[int | None, LOGPROB_COUNT] = None  # For the prompt's own tokens.
    no_repeat_ngram_size: Annotated[int, COUNT] = 0
    window_size: Annotated[int, POSITIVE_COUNT] = 0  # If any, only so many last tokens' n-grams.
    whitelist_token_ids: Sequence[int] = ()  # These may complete a repeated n-gram.

    # The gateway derives the other fields, and lm.proto's SamplingParams has one for each.
    answer_start: int = 0  # The position of the answer's first token.
    choice: int = 0  # The index among all of a request's answers, which keys the random numbers.
    seeded: bool = False  # The client chose the seed, so the sampler must draw from it.
    banned_token_ids: Sequence[int] = ()  # These are not sampled before position banned_until.
    banned_until: int = 0
    bad_token_sequences: Sequence[Sequence[int]] = ()  # The answer completes none of these.
    bad_openings: Sequence[Sequence[int]] = ()  # The answer begins with none of these.
    ngrams_include_prompt: bool = False  # Otherwise only the answer's own n-grams are banned.
    scored_token_id: int | None = None  # Prompt logprobs are of this token, at every position.
    aligned_rows: int = 0  # If any, the prompt is aligned with so many rows of its media.
    # In place of a token, the head's output is returned: at the prompt's last position, or at all.
    pooling: Literal["", "last", "all"] = ""
    pooled_token_ids: Sequence[int] = ()  # If any, only these tokens' logits are returned.

    def needs(self, position: int) -> frozenset[str]:
        """Returns the options that a sampler must have, to sample the token at this position."""
        if position < self.banned_until:
            return self._lasting_needs | {"banned_token_ids"}
        return self._lasting_needs

    @cached_property
    def _lasting_needs(self) -> frozenset[str]:
        names = (
            each.name
            for each in fields(self)
            if not _is_neutral(getattr(self, each.name), each.default)
        )
        return frozenset(names) - _NO_LASTING_NEED


# These fields only qualify another, hold for part of an answer, or concern the prompt.
_NO_LASTING_NEED = {
    *("seed", "choice", "answer_start"),
    *("banned_token_ids", "banned_until"),
    *("window_size", "whitelist_token_ids", "ngrams_include_prompt"),
    *("prompt_logprobs", "scored_token_id", "aligned_rows"),
    *("pooling", "pooled_token_ids"),
}

BOUNDS: dict[str, Bounds] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(SamplingParams, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}


def _is_neutral(value: object, default: object) -> bool:
    return not value if isinstance(value, Sized) else value == default
