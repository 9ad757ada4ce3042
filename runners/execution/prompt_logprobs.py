"""Scores a prompt's own tokens, a few rows of logits at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from triptych.runners.interface.request import PromptOutputs, SampledToken

MAX_ROWS = 64  # Rows that are scored together. Each takes a few floats for every token there is.


def score_prompt(
    outputs: PromptOutputs,
    prompt: Sequence[int],
    positions: range,
    first_row: int,
    logits_of: Callable[[Sequence[int]], Tensor],
    max_rows: int,
) -> None:
    """Writes the logprobs of a chunk of the prompt to `outputs`. The chunk's `positions` are the
    step's rows from `first_row` on, and `logits_of` returns the logits of up to `max_rows` rows."""
    params = outputs.params
    targets = list(prompt[positions.start + 1 : positions.stop + 1])
    if params.scored_token_id is not None:
        targets = [params.scored_token_id] * len(positions)
    del outputs.logprobs[positions.start :]  # After a preemption, the prompt is computed again.
    step = min(max_rows, MAX_ROWS)
    for start in range(0, len(targets), step):
        some = targets[start : start + step]
        logits = logits_of(range(first_row + start, first_row + start + len(some)))
        outputs.logprobs += _score(logits, some, params.prompt_logprobs or 0)


def _score(logits: Tensor, targets: list[int], top_count: int) -> Iterator[SampledToken]:
    logprobs = logits.float().log_softmax(-1)
    vocab_size = logits.shape[1]
    ids = torch.tensor(targets, device=logits.device)[:, None]
    # A picture's placeholder may lie beyond the logits, and is then never predicted.
    own = logprobs.gather(1, ids.clamp(max=vocab_size - 1)).where(ids < vocab_size, -torch.inf)
    ranks = (logprobs > own).sum(1) + 1
    top = logprobs.topk(min(top_count, vocab_size))
    columns = [column.tolist() for column in (own[:, 0], top.indices, top.values, ranks)]
    return map(SampledToken, targets, *columns)
