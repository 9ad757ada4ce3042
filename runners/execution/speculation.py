"""Verifies drafted tokens, and measures what that costs.

A position's token is drawn as it would be without drafts, and a draft is accepted if it equals that
token. So speculation changes no answer, greedy or sampled.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    DraftCosts,
    ModelOutput,
    SampledToken,
    SamplingParams,
    ScheduledSequence,
)

# Samples each sequence's next token, from the logits in these rows.
SampleRows = Callable[[list[ScheduledSequence], list[int]], ModelOutput]

TIMINGS = 3  # Of each kind of step. The least counts, since noise only ever adds.


def verify_drafts(seqs: Sequence[ScheduledSequence], sample: SampleRows) -> ModelOutput:
    """The logits have a row for each sequence's last certain token, and one for each draft.

    Positions are drawn in rounds, and a sequence leaves at its first wrong draft. Penalties and
    grammars therefore see only accepted tokens, and have nothing to undo.
    """
    output: dict[int, SampledToken | list[SampledToken] | Exception] = {}
    drawn: dict[int, list[SampledToken]] = {seq.sequence_id: [] for seq in seqs}
    first_rows = itertools.accumulate((1 + seq.drafts for seq in seqs), initial=0)
    live = list(zip(seqs, first_rows, strict=False))
    while live:
        views = [_up_to(seq, len(drawn[seq.sequence_id])) for seq, _ in live]
        results, going_on = sample(views, [row for _, row in live]), []
        for seq, row in live:
            result, own = results[seq.sequence_id], drawn[seq.sequence_id]
            output[seq.sequence_id] = result
            if seq.drafts and isinstance(result, SampledToken):
                unverified = seq.drafts - len(own)
                own.append(result)
                output[seq.sequence_id] = own
                if unverified and result.id == seq.tokens[-unverified]:
                    going_on.append((seq, row + 1))
        live = going_on
    return output


def _up_to(seq: ScheduledSequence, accepted: int) -> ScheduledSequence:
    """The sequence as if it ended after so many of its drafts."""
    if not seq.drafts:
        return seq
    certain = len(seq.tokens) - seq.drafts
    tokens = seq.tokens[: certain + accepted]
    return replace(seq, tokens=tokens, history=[*seq.history, *tokens[certain:]], drafts=0)


def measure_draft_costs(
    run: Callable[[ScheduledSequence], object], rolls_back: bool, has_mtp_head: bool
) -> DraftCosts:
    """`run` computes a step to its end. A model that `rolls_back` recurrent state computes rows
    again after a wrong draft, so each counts double."""
    plain = ScheduledSequence(-1, 0, [0], [0], SamplingParams(), [0], window_table=[0])
    seqs = [replace(plain, tokens=[0] * rows, drafts=rows - 1) for rows in (1, 2, BLOCK_TOKENS)]
    seqs += [replace(plain, wants_draft=True)] * has_mtp_head

    def seconds(seq: ScheduledSequence) -> float:
        started = time.perf_counter()
        run(seq)
        return time.perf_counter() - started

    timings = [[seconds(seq) for seq in seqs] for _ in range(TIMINGS)]
    one, two, many, *asking = map(min, zip(*timings, strict=True))
    row = min(1, max(0.005, (many - two) / (BLOCK_TOKENS - 2) / one))
    head = max(0, asking[0] / one - 1) if asking else None
    return DraftCosts(row * (1 + rolls_back), max(0, two / one - 1 - row), head)
