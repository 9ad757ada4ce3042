"""Scores a prompt's own tokens, a few rows of logits at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from triptych.runners.interface.request import SampledToken, ScheduledSequence

MAX_ROWS = 64  # Rows that are scored together. Each takes a few floats for every token there is.


def score_prompt(
    seq: ScheduledSequence, first_row: int, logits_of: Callable[[Sequence[int]], Tensor], most: int
) -> None:
    """Writes a chunk's logprobs to its PromptOutputs. The chunk's rows in the step start at
    `first_row`, and `logits_of` gives the logits of up to `most` rows."""
    assert seq.prompt_outputs
    params, logprobs = seq.prompt_outputs.params, seq.prompt_outputs.logprobs
    targets = list(seq.history[seq.start + 1 : seq.end + 1])
    if params.scored_token_id is not None:
        targets = [params.scored_token_id] * len(seq.tokens)
    del logprobs[seq.start :]  # After a preemption, the prompt is computed again.
    for start in range(0, len(targets), step := min(most, MAX_ROWS)):
        some = targets[start : start + step]
        logits = logits_of(range(first_row + start, first_row + start + len(some)))
        logprobs += _score(logits, some, params.prompt_logprobs or 0)


def _score(logits: Tensor, targets: list[int], top_count: int) -> Iterator[SampledToken]:
    logprobs, vocabulary = logits.float().log_softmax(-1), logits.shape[1]
    ids = torch.tensor(targets, device=logits.device)[:, None]
    # A picture's placeholder may lie beyond the logits, and is then never predicted.
    own = logprobs.gather(1, ids.clamp(max=vocabulary - 1)).where(ids < vocabulary, -torch.inf)
    ranks, top = (logprobs > own).sum(1) + 1, logprobs.topk(min(top_count, vocabulary))
    columns = own[:, 0], top.indices, top.values, ranks
    return map(SampledToken, targets, *(column.tolist() for column in columns))
