"""How a request's tokens are sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled. A top_k of 0 means all; a top_logprobs of None, no logprobs."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    top_logprobs: int | None = None
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    answer_start: int = 0  # Presence and frequency penalties count tokens from this position on.
    banned_token_ids: Sequence[int] = ()  # These are not sampled before position banned_until.
    banned_until: int = 0
    choice: int = 0  # The index among all of a request's answers, which keys the random numbers.
    seeded: bool = False  # The client chose the seed, and so counts on it.
    allowed_token_ids: Sequence[int] = ()  # If any, no other token is sampled.
    bad_token_sequences: Sequence[Sequence[int]] = ()  # The answer completes none of these.
    prompt_logprobs: int | None = None  # Like top_logprobs, for the prompt's own tokens.
    scored_token_id: int | None = None  # Prompt logprobs are of this token, at every position.
    aligned_rows: int = 0  # If any, the prompt is aligned with so many rows of its media.
    bad_openings: Sequence[Sequence[int]] = ()  # The answer begins with none of these.

    @property
    def restricts_tokens(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_token_sequences or self.bad_openings)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
