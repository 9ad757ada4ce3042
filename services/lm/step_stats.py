"""Timings of an LM's steps, for its load report, its prefill budget and the cost model."""

from collections.abc import Sequence

from triptych.runners.interface.request import BLOCK_TOKENS, ScheduledSequence
from triptych.services.runtime.step_times import StepTimes

QUICK_STEP_SECONDS = 0.01  # A pause that no reader of a stream notices.


def step_size(step: Sequence[ScheduledSequence]) -> tuple[int, int, int, int]:
    """A step's size, as in StepSample."""
    rows = sampled = decode_keys = prefill_keys = 0
    for each in step:
        if (count := len(each.tokens)) == 1:
            decode_keys += each.start
        else:
            prefill_keys += count * (each.start + count // 2)
        rows += count or BLOCK_TOKENS  # A unit that becomes cross-attention KV has no tokens.
        sampled += 1 + each.drafts if each.sampling_params else 0
    return rows, sampled, decode_keys, prefill_keys


def quick_rows(rows: int, seconds: float) -> int:
    """The rows that fit QUICK_STEP_SECONDS, at the pace of a step with so many."""
    return int(rows * QUICK_STEP_SECONDS / max(seconds, 1e-6))


class StepStats:
    def __init__(self) -> None:
        self.token_seconds = 0.0  # A moving average of the steps that decode.
        self.prefill_seconds = 0.0  # In all. Decoding fills any time there is, so it is left out.
        self.quick_prefill_tokens = 0  # At the last prefill's pace.
        self.times = StepTimes()

    def add(self, step: Sequence[ScheduledSequence], seconds: float) -> None:
        rows = [len(each.tokens) - each.drafts or BLOCK_TOKENS for each in step]
        self.prefill_seconds += seconds * (1 - rows.count(1) / sum(rows))
        if max(rows) > 1:
            self.quick_prefill_tokens = quick_rows(sum(rows), seconds)
        if 1 in rows:
            self.token_seconds += 0.1 * (seconds - self.token_seconds)
        self.times.add(step_size(step), seconds)
