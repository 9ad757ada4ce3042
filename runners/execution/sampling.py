"""Samples tokens on the host: a batch in one call to the native kernels, or one row in NumPy.

The random number comes from (seed, choice, position) alone. No generator state exists, so a token
is the same on any replica, in any batch, and after a resume.
"""

import struct
from collections.abc import Callable, Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from triptych.runners.interface import request
from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.request import (
    ModelOutput,
    SampledToken,
    SamplingParams,
    ScheduledSequence,
)

# Below this, dividing by the temperature overflows, and sampling is all but greedy anyway.
GREEDY_BELOW = 1e-5
BANNED_LOGIT = -3e32  # A score that stays finite, even at the least temperature.

# A family's own limits on the next token. Given scores, the sequence and where its answer starts,
# it returns new scores. Such a family's logprobs are taken from those, and not from the logits.
LogitsProcessor = Callable[[NDArray[np.float32], Sequence[int], int], NDArray[np.float32]]

_draw_key = struct.Struct("<qII").pack  # Takes a seed, a choice and a position.


class BadLogitsError(ArithmeticError):
    """The model gave a sequence logits that are not finite."""

    def __init__(self) -> None:
        super().__init__("the model's logits are not finite")


def seeded_uniform(seed: int, choice: int, position: int) -> float:
    """Returns the random number in [0, 1) that samples the token at this position."""
    digest = blake3(_draw_key(seed, choice, position)).digest(8)
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def seeded_bits(seqs: Sequence[ScheduledSequence]) -> NDArray[np.int64]:
    """Returns the 64 bits of each sequence's next random number, which `seeded_uniform` scales."""
    digests = [
        blake3(_draw_key(params.seed, params.choice, seq.start + len(seq.tokens))).digest(8)
        for seq in seqs
        if (params := seq.sampling_params)
    ]
    return np.frombuffer(b"".join(digests), "<i8")


def top_token_ids(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the largest logits, largest first, and lowest id first among equals."""
    count = min(count, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def sample_next(
    seq: ScheduledSequence, logits: NDArray[np.float32], processor: LogitsProcessor | None = None
) -> SampledToken | Exception:
    """Samples a sequence's next token. An error is returned, since it fails this sequence alone."""
    params = seq.sampling_params
    assert params
    try:
        return sample(logits, params, seq.end, seq.history, seq.grammar_matcher, processor)
    except (BadLogitsError, GrammarError) as error:
        return error


def sample_batch(
    seqs: Sequence[ScheduledSequence],
    logits: NDArray[np.float32],
    processor: LogitsProcessor | None,
    sample_rows: Callable[[Sequence[tuple[float, ...]], int], list[int]],
) -> ModelOutput:
    """Gives what `sample_next` would for each row, with one call of NativeKernels.sample."""
    output: dict[int, SampledToken | Exception] = {}
    rows, pending, first_row, stride = [], [], logits.ctypes.data, logits.strides[0]
    for index, seq in enumerate(seqs):
        params, position, scores = seq.sampling_params, seq.end, None
        assert params
        if processor or seq.grammar_matcher or _has_penalties(params, position):
            try:
                limits = seq.history, seq.grammar_matcher, processor
                scores = np.ascontiguousarray(
                    _scores(logits[index], params, position, *limits), "f4"
                )
            except (BadLogitsError, GrammarError) as error:
                output[seq.sequence_id] = error
                continue
        address = first_row + index * stride if scores is None else scores.ctypes.data
        if params.temperature < GREEDY_BELOW:
            rows.append((address, 0.0, 1.0, 0.0, 0.0, 0, 0))
        else:
            uniform = seeded_uniform(params.seed, params.choice, position)
            top_k = min(params.top_k, logits.shape[1])
            rows.append(
                (address, uniform, params.top_p, params.temperature, params.min_p, top_k, 0)
            )
        pending.append((index, params.top_logprobs, scores))  # This keeps the scores alive.
    for (index, top, scores), token in zip(
        pending, sample_rows(rows, logits.shape[1]), strict=True
    ):
        sequence_id = seqs[index].sequence_id
        if token < 0:
            output[sequence_id] = BadLogitsError()
        elif top is None:
            output[sequence_id] = SampledToken(token)
        else:
            own = scores if processor and scores is not None else logits[index]
            output[sequence_id] = _with_logprobs(token, own, top)
    return output


def sample(
    logits: NDArray[np.float32],
    params: SamplingParams,
    position: int,
    history: Sequence[int] = (),
    matcher: request.GrammarMatcher | None = None,
    logits_processor: LogitsProcessor | None = None,
) -> SampledToken:
    scores = _scores(logits, params, position, history, matcher, logits_processor)
    token = int(scores.argmax())
    if params.temperature >= GREEDY_BELOW:
        uniform = seeded_uniform(params.seed, params.choice, position)
        token = _sample_random(scores - scores[token], params, uniform)
    if params.top_logprobs is None:
        return SampledToken(token)
    return _with_logprobs(token, scores if logits_processor else logits, params.top_logprobs)


def _scores(
    logits: NDArray[np.float32],
    params: SamplingParams,
    position: int,
    history: Sequence[int],
    matcher: request.GrammarMatcher | None,
    logits_processor: LogitsProcessor | None,
) -> NDArray[np.float32]:
    """The logits after penalties, the family's limits and the grammar's mask."""
    if not np.isfinite(logits.max()):
        raise BadLogitsError
    scores = logits
    if _has_penalties(params, position):
        scores = _apply_penalties(logits, params, position, history)
    if logits_processor:
        scores = logits_processor(scores, history, params.answer_start)
    if matcher:
        bits = np.frombuffer(matcher.token_bitmask(history), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        scores = np.where(allowed, scores, -np.inf)
    return scores


def _with_logprobs(token: int, logits: NDArray[np.float32], top_count: int) -> SampledToken:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = top_token_ids(logits, top_count).tolist() if top_count else []
    return SampledToken(token, float(logprobs[token]), top, logprobs[top].tolist())


def _has_penalties(params: SamplingParams, position: int) -> bool:
    """Whether any penalty, bias or ban applies at this position."""
    banned = position < params.banned_until or params.restricts_tokens
    return banned or bool(params.logit_bias) or params.has_penalties


def _apply_penalties(
    logits: NDArray[np.float32], params: SamplingParams, position: int, history: Sequence[int]
) -> NDArray[np.float32]:
    """Returns a copy with the biases and penalties."""
    banned = params.banned_token_ids if position < params.banned_until else ()
    scores = logits.copy()
    scores[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float32)
    if (penalty := np.float32(params.repetition_penalty)) != 1:
        seen = np.array(history, np.intp)
        seen = seen[seen < len(scores)]  # A placeholder may lie beyond the logits.
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if params.presence_penalty or params.frequency_penalty:
        answer = np.array(history[params.answer_start :], np.intp)
        ids, counts = np.unique(answer, return_counts=True)
        penalties = params.presence_penalty + params.frequency_penalty * counts
        scores[ids] -= penalties.astype(np.float32)
    scores[list(banned)] = BANNED_LOGIT
    for *head, last in params.bad_token_sequences:
        start = len(history) - len(head)
        if start >= params.answer_start and list(history[start:]) == head:
            scores[last] = BANNED_LOGIT
    for *head, last in params.bad_openings:
        is_next = position == params.answer_start + len(head)
        if is_next and list(history[params.answer_start :]) == head:
            scores[last] = BANNED_LOGIT
    if allowed := list(params.allowed_token_ids):
        kept, scores = scores[allowed], np.full_like(scores, -np.inf)
        scores[allowed] = kept
    return scores


def _sample_random(logits: NDArray[np.float32], params: SamplingParams, uniform: float) -> int:
    ids = top_token_ids(logits, params.top_k) if params.top_k else None
    weights = np.exp((logits if ids is None else logits[ids]) / np.float32(params.temperature))
    if params.top_p < 1:
        ranked = np.sort(weights)[::-1]
        totals = ranked.cumsum(dtype=np.float64)
        weights[weights < ranked[totals.searchsorted(params.top_p * totals[-1])]] = 0
    if params.min_p:  # The likeliest token has a weight of 1.
        weights[weights < params.min_p] = 0
    totals = weights.cumsum(dtype=np.float64)
    index = int(totals.searchsorted(uniform * totals[-1], side="right"))
    return index if ids is None else int(ids[index])
