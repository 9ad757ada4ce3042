"""Draws a token from one row of logits.

The random number comes from (seed, choice, position) alone. No generator state exists, so a draw
is the same on any replica, in any batch, and after a resume.
"""

import struct
from collections.abc import Callable, Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from triptych.runners.errors import GrammarError
from triptych.runners.request import Chunk, Draw, Guide, Sampled

# Below this, dividing by the temperature overflows, and the draw is all but greedy anyway.
GREEDY_BELOW = 1e-5
BARRED = -3e32  # A score that stays finite, even at the least temperature.

# A family's own limits on the next token. Given scores, the sequence and where its answer starts,
# it returns new scores.
Rules = Callable[[NDArray[np.float32], Sequence[int], int], NDArray[np.float32]]


class BadLogitsError(ArithmeticError):
    pass


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1)."""
    digest = blake3(struct.pack("<qII", seed, choice, position)).digest(8)
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def likeliest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the largest logits, largest first, and lowest id first among equals."""
    count = min(count, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def sample_after(
    chunk: Chunk, logits: NDArray[np.float32], rules: Rules | None = None
) -> Sampled | Exception:
    """A failure is returned, since it is this sequence's alone."""
    assert chunk.draw
    try:
        return sample(logits, chunk.draw, chunk.end, chunk.history, chunk.guide, rules)
    except (BadLogitsError, GrammarError) as error:
        return error


def sample(
    logits: NDArray[np.float32],
    draw: Draw,
    position: int,
    history: Sequence[int] = (),
    guide: Guide | None = None,
    rules: Rules | None = None,
) -> Sampled:
    token = int(logits.argmax())
    peak = logits[token]
    if not np.isfinite(peak):
        raise BadLogitsError("the model's logits are not finite")
    scores = _adjusted(logits, draw, position, history)
    if rules:
        scores = rules(scores, history, draw.answer_start)
    if guide:
        bits = np.frombuffer(guide.allowed(history), np.uint8)
        scores = np.where(
            np.unpackbits(bits, count=len(logits), bitorder="little"), scores, -np.inf
        )
    if scores is not logits:
        token = int(scores.argmax())
    if draw.temperature >= GREEDY_BELOW:
        token = _draw(scores - scores[token], draw, uniform(draw.seed, draw.choice, position))
    if draw.top_logprobs is None:
        return Sampled(token)
    logprobs = logits - peak
    logprobs -= np.log(np.exp(logprobs).sum())
    top = likeliest(logits, draw.top_logprobs).tolist() if draw.top_logprobs else []
    return Sampled(token, float(logprobs[token]), top, logprobs[top].tolist())


def _adjusted(
    logits: NDArray[np.float32], draw: Draw, position: int, history: Sequence[int]
) -> NDArray[np.float32]:
    """A copy with the biases and penalties, or `logits` itself if there are none."""
    barred = draw.barred_tokens if position < draw.barred_until else ()
    if not (barred or draw.logit_bias or draw.penalises):
        return logits
    scores = logits.copy()
    scores[list(draw.logit_bias)] += np.array(list(draw.logit_bias.values()), np.float32)
    if (penalty := np.float32(draw.repetition_penalty)) != 1:
        seen = np.array(history, np.intp)
        seen = seen[seen < len(scores)]  # A placeholder may lie beyond the logits.
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if draw.presence_penalty or draw.frequency_penalty:
        ids, times = np.unique(np.array(history[draw.answer_start :], np.intp), return_counts=True)
        scores[ids] -= (draw.presence_penalty + draw.frequency_penalty * times).astype(np.float32)
    scores[list(barred)] = BARRED
    return scores


def _draw(logits: NDArray[np.float32], draw: Draw, point: float) -> int:
    ids = likeliest(logits, draw.top_k) if draw.top_k else None
    weights = np.exp((logits if ids is None else logits[ids]) / np.float32(draw.temperature))
    if draw.top_p < 1:
        ranked = np.sort(weights)[::-1]
        totals = ranked.cumsum(dtype=np.float64)
        weights[weights < ranked[totals.searchsorted(draw.top_p * totals[-1])]] = 0
    if draw.min_p:  # The likeliest has a weight of 1.
        weights[weights < draw.min_p] = 0
    totals = weights.cumsum(dtype=np.float64)
    index = int(totals.searchsorted(point * totals[-1], side="right"))
    return index if ids is None else int(ids[index])
