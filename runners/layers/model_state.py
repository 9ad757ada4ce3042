"""What is specific to a model within a step, kept out of the runners' shared loop."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.runners.interface.request import MediaItem, ScheduledSequence, Unit
from triptych.runners.layers.decoder import Decoder
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.rope import RotaryEmbedding
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace

Embeddings = Mapping[bytes, Tensor]


class ModelState:
    """Fills a step's inputs. This base has plain RoPE, and media that replace placeholders.

    All that it keeps of a request follows from its items, so any replica can make it again.
    """

    def __init__(self, config: DecoderConfig, weights: WeightLoader) -> None:
        self.config, self.kernels = config, weights.kernels
        decoder = weights.at(config.prefix)
        self._embedding = decoder.tensor("embed_tokens.weight", *config.embedding_shape)
        self.rope = RotaryEmbedding(config, weights.kernels)
        self.items: dict[int, Sequence[MediaItem]] = {}

    def add_request(self, sequence_id: int, items: Sequence[MediaItem]) -> None:
        self.items[sequence_id] = items

    def remove_request(self, sequence_id: int) -> None:
        del self.items[sequence_id]

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        """Returns the shape of a unit's embedding. Safe to call from any thread."""
        return unit.rows, self.config.hidden

    def cross_blocks(self, items: Sequence[MediaItem]) -> int:
        """Counts the blocks of these items' cross-attention KV. Safe to call from any thread."""
        return 0

    def write_cross_kv(self, seq: ScheduledSequence, media: Embeddings, decoder: Decoder) -> None:
        """Fills the cross-attention blocks of the items in `seq.cross_attention_inputs`."""
        raise TypeError("this model has no cross-attention")

    def align(self, seq: ScheduledSequence, span: slice, workspace: Workspace) -> None:
        """After each chunk of a prompt, works towards its PromptOutputs.token_rows."""
        raise TypeError("this model cannot align a prompt with its media")

    def fill(
        self,
        seqs: Sequence[ScheduledSequence],
        tokens: Tensor,
        media: Embeddings,
        workspace: Workspace,
    ) -> None:
        """Writes a row of each input for each token, and leaves `tokens` as it is. `media` has
        every unit that they read."""
        rows = tokens.shape[0]
        workspace.hidden[:rows] = self.embed(tokens)
        self.fill_media(seqs, media, workspace)
        self.fill_positions(seqs, rows, workspace)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding.index_select(0, tokens)

    def fill_media(
        self, seqs: Sequence[ScheduledSequence], media: Embeddings, workspace: Workspace
    ) -> None:
        for _, unit, part, rows in self.scheduled_units(seqs):
            workspace.hidden[rows] = media[unit.mm_hash][part]

    def fill_positions(
        self, seqs: Sequence[ScheduledSequence], rows: int, workspace: Workspace
    ) -> None:
        self.fill_rotation(self.rope, workspace, workspace.inputs["rotation"][:rows])

    def fill_rotation(self, rope: RotaryEmbedding, workspace: Workspace, out: Tensor) -> None:
        positions = workspace.caches.batch.positions[: out.shape[0]]
        table = rope.up_to(int(positions.max()) + 1)
        torch.index_select(table, 0, self.kernels.integers(positions), out=out)

    def scatter_media(
        self, seqs: Sequence[ScheduledSequence], media: Embeddings, placeholder: int, hidden: Tensor
    ) -> list[int]:
        """Writes embeddings whose placeholders have other tokens among them. Returns their rows."""
        written, first_row = list[int](), 0
        for seq in seqs:
            for _, unit, part, rows in self.scheduled_units([seq]):
                marks = np.array(seq.history[unit.start : unit.end]) == placeholder
                first, own = (
                    marks[: part.start].sum(),
                    first_row + rows.start + np.flatnonzero(marks[part]),
                )
                hidden[self.kernels.integers(own)] = media[unit.mm_hash][first : first + len(own)]
                written += own.tolist()
            first_row += len(seq.tokens)
        return written

    def scheduled_units(
        self, seqs: Sequence[ScheduledSequence]
    ) -> Iterator[tuple[MediaItem, Unit, slice, slice]]:
        """Yields each unit that the step reads, the part of its span, and the step's rows."""
        row = 0
        for seq in seqs if any(self.items.values()) else ():
            for item in self.items[seq.sequence_id]:
                shift = row - seq.start
                for unit in item.units if item.units[-1].end > seq.start else ():
                    start, end = max(unit.start, seq.start), min(unit.end, seq.end)
                    if start < end:
                        part = slice(start - unit.start, end - unit.start)
                        yield item, unit, part, slice(start + shift, end + shift)
            row += len(seq.tokens)
