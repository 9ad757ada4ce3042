"""The model state of decoders that read their media through cross-attention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from triptych.runners.backends.paged_batch import Segment
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.request import NO_END, MediaItem
from triptych.runners.interface.request_state import Requests, RequestState
from triptych.runners.layers.decoder import Decoder, LayerSource
from triptych.runners.layers.model_state import Embeddings, ModelState
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class CrossAttentionSpan(NamedTuple):
    """The stored cross-attention keys that the tokens from `start` on attend to."""

    start: int
    keys: range
    sees_media: bool  # These tokens' value of the workspace input "sees_media".


class CrossLayout(NamedTuple):
    """What follows from a sequence's items and its blocks for them, kept from step to step."""

    pages: tuple[int, ...]  # A tuple, which PagedBatch does not write again.
    spans: list[tuple[CrossAttentionSpan, int]]  # Each with its end.
    queries: list[Tensor]  # For `align`: those of each chunk of the prompt so far.


class CrossAttentionState(ModelState):
    """Stores each item's one unit as cross-attention KV, in order. Every token sees all of it."""

    def __init__(
        self, family: LayerSource, weights: WeightLoader, layers: int, cross_attentions: int
    ) -> None:
        """`layers` counts the self-attention layers, and `cross_attentions` the others."""
        super().__init__(family, weights)
        self._layers = layers
        self._pages = np.arange(layers // cross_attentions) * cross_attentions

    def attention_spans(self, items: Sequence[MediaItem]) -> list[CrossAttentionSpan]:
        """Returns the spans of a sequence in order, from position 0."""
        return [CrossAttentionSpan(0, range(_rows(items)), bool(items))]

    def write_cross_kv(
        self, request: RequestState, index: int, media: Embeddings, decoder: Decoder
    ) -> None:
        table = self.layout(request).pages
        workspace = decoder.workspace
        unit = request.items[index].units[0]
        rest = media[unit.mm_hash]
        first = _rows(request.items[:index])
        for start in range(first, first + unit.rows, workspace.rows):
            end = min(first + unit.rows, start + workspace.rows)
            rows = workspace.caches.cross_batch.fill([Segment(start, end, table, range(end))])
            workspace.hidden[:rows] = rest[:rows]
            rest = rest[rows:]
            lora_spans = [(slice(0, rows), request.adapter)] if request.adapter else []
            decoder.write_cross_kv(rows, lora_spans)

    def fill_media(self, batch: Requests, media: Embeddings, workspace: Workspace) -> None:
        segments = []
        gates: list[bool] = []
        for request in batch:
            layout = self.layout(request)
            for span, span_end in layout.spans:
                start = max(request.start, span.start)
                end = min(request.end, span_end)
                if start < end:
                    segments.append(Segment(start, end, layout.pages, span.keys))
                    gates += [span.sees_media] * (end - start)
        workspace.caches.cross_batch.fill(segments)
        if "sees_media" in workspace.inputs:
            workspace.inputs["sees_media"][: len(gates), 0] = self.kernels.integers(gates)

    def layout(self, request: RequestState) -> CrossLayout:
        if request.model_state is None:
            first_pages = np.array(request.tables[KvKind.CROSS], int) * self._layers
            pages = np.add.outer(first_pages, self._pages).ravel().tolist()
            spans = self.attention_spans(request.items)
            ends = [*(span.start for span in spans[1:]), NO_END]
            request.model_state = CrossLayout(tuple(pages), list(zip(spans, ends, strict=True)), [])
        layout: CrossLayout = request.model_state
        return layout


def _rows(items: Sequence[MediaItem]) -> int:
    return sum(item.units[0].rows for item in items)
