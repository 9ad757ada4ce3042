"""For decoders that read their media through cross-attention."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from triptych.runners.kernels.paged import Segment
from triptych.runners.layers.decoder import Decoder
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.model_state import Media, ModelState
from triptych.runners.layers.workspace import Workspace
from triptych.runners.request import FOREVER, Chunk, Item, blocks_for
from triptych.runners.weights import Weights


class Sight(NamedTuple):
    """What the tokens from `start` on see of the stored keys."""

    start: int
    keys: range
    of_media: bool  # It is the input "sees_media".


class CrossState(ModelState):
    """An item is one unit. Here its rows are stored in order, and every token sees all of them."""

    def __init__(self, config: DecoderConfig, weights: Weights, layers: int, crosses: int) -> None:
        """So many layers attend to the sequence, and so many to the media."""
        super().__init__(config, weights)
        self._layers, self._pages = layers, np.arange(layers // crosses) * crosses

    def places(self, items: Sequence[Item], index: int) -> list[range]:
        """Where the runs of one item's rows are stored."""
        start = sum(item.units[0].rows for item in items[:index])
        return [range(start, start + items[index].units[0].rows)]

    def sights(self, items: Sequence[Item]) -> list[Sight]:
        """In order, from position 0."""
        return [Sight(0, range(_rows(items)), bool(items))]

    def cross_blocks(self, items: Sequence[Item]) -> int:
        return -(-blocks_for(_rows(items)) // len(self._pages))

    def _table(self, chunk: Chunk) -> list[int]:
        first_pages = np.array(chunk.cross_table, int) * self._layers
        return list(np.add.outer(first_pages, self._pages).ravel().tolist())

    def absorb(self, chunk: Chunk, media: Media, decoder: Decoder) -> None:
        items, table, work = self.items[chunk.sequence_id], self._table(chunk), decoder.work
        for index in chunk.absorbs:
            rest = media[items[index].units[0].mm_hash]
            for place in self.places(items, index):
                for start in place[:: work.rows]:
                    end = min(place.stop, start + work.rows)
                    rows = work.caches.cross_batch.fill([Segment(start, end, table, range(end))])
                    work.hidden[:rows], rest = rest[:rows], rest[rows:]
                    decoder.absorb(rows, [(slice(0, rows), chunk.adapter)] if chunk.adapter else ())

    def fill_media(self, chunks: Sequence[Chunk], media: Media, work: Workspace) -> None:
        segments, gates = [], list[bool]()
        for chunk in chunks:
            sights = [*self.sights(self.items[chunk.sequence_id]), Sight(FOREVER, range(0), False)]
            table = self._table(chunk)
            for sight, following in itertools.pairwise(sights):
                start, end = max(chunk.start, sight.start), min(chunk.end, following.start)
                if start < end:
                    segments.append(Segment(start, end, table, sight.keys))
                    gates += [sight.of_media] * (end - start)
        work.caches.cross_batch.fill(segments)
        if "sees_media" in work.inputs:
            work.inputs["sees_media"][: len(gates), 0] = self.kernels.integers(gates)


def _rows(items: Sequence[Item]) -> int:
    return sum(item.units[0].rows for item in items)
