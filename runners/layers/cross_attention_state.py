"""The model state of decoders that read their media through cross-attention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from triptych.runners.backends.paged_batch import Segment
from triptych.runners.interface.request import NO_END, MediaItem, ScheduledSequence, blocks_for
from triptych.runners.layers.decoder import Decoder
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.model_state import Embeddings, ModelState
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class CrossAttentionSpan(NamedTuple):
    """The stored cross-attention keys that the tokens from `start` on attend to."""

    start: int
    keys: range
    sees_media: bool  # These tokens' value of the workspace input "sees_media".


class _Layout(NamedTuple):
    """What follows from a sequence's items and its blocks for them, kept from step to step."""

    cross_table: Sequence[int]
    pages: tuple[int, ...]  # A tuple, which PagedBatch does not write again.
    spans: list[tuple[CrossAttentionSpan, int]]  # Each with its end.


class CrossAttentionState(ModelState):
    """Stores each item's one unit as cross-attention KV, in order. Every token sees all of it."""

    def __init__(
        self, config: DecoderConfig, weights: WeightLoader, layers: int, cross_attentions: int
    ) -> None:
        """`layers` counts the self-attention layers, and `cross_attentions` the others."""
        super().__init__(config, weights)
        self._layers, self._pages = layers, np.arange(layers // cross_attentions) * cross_attentions
        self._layouts: dict[int, _Layout] = {}

    def remove_request(self, sequence_id: int) -> None:
        super().remove_request(sequence_id)
        self._layouts.pop(sequence_id, None)

    def key_ranges(self, items: Sequence[MediaItem], index: int) -> list[range]:
        """Returns the positions in the cross-attention KV at which one item's rows are stored."""
        start = _rows(items[:index])
        return [range(start, start + items[index].units[0].rows)]

    def attention_spans(self, items: Sequence[MediaItem]) -> list[CrossAttentionSpan]:
        """Returns the spans of a sequence in order, from position 0."""
        return [CrossAttentionSpan(0, range(_rows(items)), bool(items))]

    def cross_blocks(self, items: Sequence[MediaItem]) -> int:
        return -(-blocks_for(_rows(items)) // len(self._pages))

    def page_table(self, seq: ScheduledSequence) -> list[int]:
        first_pages = np.array(seq.cross_table, int) * self._layers
        return list(np.add.outer(first_pages, self._pages).ravel().tolist())

    def write_cross_kv(self, seq: ScheduledSequence, media: Embeddings, decoder: Decoder) -> None:
        items, table = self.items[seq.sequence_id], self.page_table(seq)
        workspace = decoder.workspace
        for index in seq.cross_attention_inputs:
            rest = media[items[index].units[0].mm_hash]
            for keys in self.key_ranges(items, index):
                for start in keys[:: workspace.rows]:
                    end = min(keys.stop, start + workspace.rows)
                    segment = Segment(start, end, table, range(end))
                    rows = workspace.caches.cross_batch.fill([segment])
                    workspace.hidden[:rows], rest = rest[:rows], rest[rows:]
                    lora_spans = [(slice(0, rows), seq.adapter)] if seq.adapter else []
                    decoder.write_cross_kv(rows, lora_spans)

    def fill_media(
        self, seqs: Sequence[ScheduledSequence], media: Embeddings, workspace: Workspace
    ) -> None:
        segments, gates = [], list[bool]()
        for seq in seqs:
            _, table, spans = self._layout(seq)
            for span, span_end in spans:
                start, end = max(seq.start, span.start), min(seq.end, span_end)
                if start < end:
                    segments.append(Segment(start, end, table, span.keys))
                    gates += [span.sees_media] * (end - start)
        workspace.caches.cross_batch.fill(segments)
        if "sees_media" in workspace.inputs:
            workspace.inputs["sees_media"][: len(gates), 0] = self.kernels.integers(gates)

    def _layout(self, seq: ScheduledSequence) -> _Layout:
        layout = self._layouts.get(seq.sequence_id)
        if layout is None or layout.cross_table is not seq.cross_table:  # Preemption replaces it.
            spans = self.attention_spans(self.items[seq.sequence_id])
            ends = [*(span.start for span in spans[1:]), NO_END]
            layout = self._layouts[seq.sequence_id] = _Layout(
                seq.cross_table, tuple(self.page_table(seq)), list(zip(spans, ends, strict=True))
            )
        return layout


def _rows(items: Sequence[MediaItem]) -> int:
    return sum(item.units[0].rows for item in items)
