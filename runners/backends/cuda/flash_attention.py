"""Torch's variable-length FlashAttention, for towers and prefill.

Its own paged mode needs blocks of 256 tokens, so keys from earlier steps are gathered for it.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.interface import Attention, Kernels
from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.backends.paged_kv import split_pages
from triptych.runners.interface.request import BLOCK_TOKENS

# Gathering keys pays only if enough rows read them. The second also bounds the copy's memory.
MIN_ROWS_TO_GATHER = 16
MAX_KEYS_PER_ROW = 64


def supports(op: Attention) -> bool:
    return op.heads.dim % 8 == 0 and op.heads.dim <= 256 and not op.softcap and op.sinks is None


class Mask(NamedTuple):
    """A mask that FlashAttention has. It lines a sequence's last row up with its last key."""

    causal: bool
    keys_before: int | None = None  # How many keys a row sees before its own, in a sliding window.


class VarlenCall:
    """One call, for adjacent segments that have the same mask."""

    def __init__(
        self, batch: PagedBatch, spans: Sequence[slice], mask: Mask, kernels: Kernels
    ) -> None:
        self._batch = batch
        self._spans = spans
        self._mask = mask
        self._kernels = kernels
        self._rows = slice(spans[0].start, spans[-1].stop)
        self._keys = [_keys_of(batch, span) for span in spans]
        self._has_all_keys = all(_holds_its_keys(batch, span) for span in spans)
        lengths = [span.stop - span.start for span in spans], list(map(len, self._keys))
        self._longest = list(map(max, lengths))
        edges = [list(itertools.accumulate(each, initial=0)) for each in lengths]
        self._edges = [kernels.upload(torch.tensor(each, dtype=torch.int32)) for each in edges]

    @cached_property
    def _places(self) -> Tensor:
        """The block of every key, and its place in that block."""
        starts = self._batch.table_starts[[span.start for span in self._spans]]
        keys = [
            int(start) * BLOCK_TOKENS + np.arange(own.start, own.stop)
            for start, own in zip(starts, self._keys, strict=True)
        ]
        entries, places = np.divmod(np.concatenate(keys), BLOCK_TOKENS)
        return self._kernels.integers([self._batch.block_tables[entries], places])

    def attend(self, qkv: Tensor, op: Attention, out: Tensor) -> None:
        """Takes `qkv` and `out` as [rows, heads, head_dim]."""
        heads = op.heads
        q, k, v = qkv[self._rows].tensor_split([heads.queries, heads.queries + heads.kv], dim=1)
        if not (op.stores and self._has_all_keys):
            blocks, places = self._places
            k, v = (x[blocks, :, places].contiguous() for x in split_pages(op.pages, heads.dim))
        # torch.nn.attention.varlen wraps this operator, but its own arguments change by release.
        out[self._rows] = torch.ops.aten._flash_attention_forward(
            q, k, v, *self._edges, *self._longest, 0.0, self._mask.causal, False,
            window_size_left=self._mask.keys_before,
        )[0]  # fmt: skip


def plan(
    batch: PagedBatch, spans: Sequence[slice], kernels: Kernels
) -> tuple[list[VarlenCall], list[slice]]:
    """Returns calls for the segments that suit FlashAttention, and the rows of the others."""
    calls = []
    others = list[slice]()
    for mask, adjacent in itertools.groupby(spans, lambda span: _mask_of(batch, span)):
        if mask:
            calls.append(VarlenCall(batch, list(adjacent), mask, kernels))
        else:
            others += adjacent
    return calls, others


def _keys_of(batch: PagedBatch, span: slice) -> range:
    return range(batch.skipped[span.start], batch.visible[span.stop - 1])


def _holds_its_keys(batch: PagedBatch, span: slice) -> bool:
    """Whether a segment sees only its own rows, as a tower's and a prompt's first chunk do."""
    first = int(batch.positions[span.start])
    return _keys_of(batch, span) == range(first, first + span.stop - span.start)


def _mask_of(batch: PagedBatch, span: slice) -> Mask | None:
    """Returns None for a segment that is better left in its pages, or whose mask is another."""
    rows = span.stop - span.start
    keys = _keys_of(batch, span)
    worth_gathering = rows >= MIN_ROWS_TO_GATHER and 0 < len(keys) <= MAX_KEYS_PER_ROW * rows
    if not (worth_gathering or _holds_its_keys(batch, span)):
        return None
    visible = batch.visible[span]
    skipped = batch.skipped[span]
    slides = skipped[-1] > keys.start
    if visible[0] == keys.stop and not slides:
        return Mask(causal=False)
    if not np.array_equal(visible, np.arange(keys.stop - rows, keys.stop) + 1):
        return None  # It has a bidirectional unit.
    if not slides:
        return Mask(causal=True)
    window = int(visible[-1] - skipped[-1])
    is_sliding = np.array_equal(skipped, np.maximum(visible - window, keys.start))
    return Mask(True, window - 1) if is_sliding else None
