"""For decoders that read their media through cross-attention."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from triptych.runners.backends.paged_kv import Segment
from triptych.runners.interface.request import NO_END, MediaItem, ScheduledSequence, blocks_for
from triptych.runners.layers.decoder import Decoder
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.model_state import Embeddings, ModelState
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class CrossAttentionSpan(NamedTuple):
    """What the tokens from `start` on see of the stored keys."""

    start: int
    keys: range
    of_media: bool  # It is the input "sees_media".


class CrossAttentionState(ModelState):
    """An item is one unit. Here its rows are stored in order, and every token sees all of them."""

    def __init__(
        self, config: DecoderConfig, weights: WeightLoader, layers: int, cross_attentions: int
    ) -> None:
        """So many layers attend to the sequence, and so many to the media."""
        super().__init__(config, weights)
        self._layers, self._pages = layers, np.arange(layers // cross_attentions) * cross_attentions

    def places(self, items: Sequence[MediaItem], index: int) -> list[range]:
        """Where the runs of one item's rows are stored."""
        start = sum(item.units[0].rows for item in items[:index])
        return [range(start, start + items[index].units[0].rows)]

    def attention_spans(self, items: Sequence[MediaItem]) -> list[CrossAttentionSpan]:
        """In order, from position 0."""
        return [CrossAttentionSpan(0, range(_rows(items)), bool(items))]

    def cross_blocks(self, items: Sequence[MediaItem]) -> int:
        return -(-blocks_for(_rows(items)) // len(self._pages))

    def _table(self, seq: ScheduledSequence) -> list[int]:
        first_pages = np.array(seq.cross_table, int) * self._layers
        return list(np.add.outer(first_pages, self._pages).ravel().tolist())

    def write_cross_kv(self, seq: ScheduledSequence, media: Embeddings, decoder: Decoder) -> None:
        items, table, workspace = self.items[seq.sequence_id], self._table(seq), decoder.workspace
        for index in seq.cross_attention_inputs:
            rest = media[items[index].units[0].mm_hash]
            for place in self.places(items, index):
                for start in place[:: workspace.rows]:
                    end = min(place.stop, start + workspace.rows)
                    rows = workspace.caches.cross_batch.fill(
                        [Segment(start, end, table, range(end))]
                    )
                    workspace.hidden[:rows], rest = rest[:rows], rest[rows:]
                    decoder.write_cross_kv(
                        rows, [(slice(0, rows), seq.adapter)] if seq.adapter else ()
                    )

    def fill_media(
        self, seqs: Sequence[ScheduledSequence], media: Embeddings, workspace: Workspace
    ) -> None:
        segments, gates = [], list[bool]()
        for seq in seqs:
            attention_spans = [
                *self.attention_spans(self.items[seq.sequence_id]),
                CrossAttentionSpan(NO_END, range(0), False),
            ]
            table = self._table(seq)
            for span, following in itertools.pairwise(attention_spans):
                start, end = max(seq.start, span.start), min(seq.end, following.start)
                if start < end:
                    segments.append(Segment(start, end, table, span.keys))
                    gates += [span.of_media] * (end - start)
        workspace.caches.cross_batch.fill(segments)
        if "sees_media" in workspace.inputs:
            workspace.inputs["sees_media"][: len(gates), 0] = self.kernels.integers(gates)


def _rows(items: Sequence[MediaItem]) -> int:
    return sum(item.units[0].rows for item in items)
