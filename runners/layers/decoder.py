"""A decoder: a family's sublayers, recorded on the buffers and caches of one rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from triptych.runners.kernels.interface import Adapted, Kernels, Packed, Program
from triptych.runners.kernels.paged import PagedBatch, PagedKv
from triptych.runners.layers.attention import CrossAttention, SelfAttention
from triptych.runners.layers.delta import GatedDelta
from triptych.runners.layers.workspace import Caches, Workspace
from triptych.runners.models.family import Generator
from triptych.runners.weights import Weights

Numbered = TypeVar("Numbered", SelfAttention, CrossAttention, GatedDelta)


class Sublayer(Protocol):
    row_local: bool  # It reads nothing but its own row of `hidden`.

    def record(self, program: Program, work: Workspace) -> None:
        """Records its change to `work.hidden`."""


@dataclass(frozen=True)
class Room:
    rows: int
    sequences: int
    table_entries: int
    blocks: int
    slots: int = 0


class DecoderWeights:
    """Only the first rank has the head."""

    def __init__(self, family: Generator, weights: Weights) -> None:
        self.config = config = family.decoder
        self.kernels, self.leads = weights.kernels, weights.shard.rank == 0
        layers = (weights.at(f"{config.prefix}.layers.{i}") for i in range(config.layers))
        self.sublayers = [s for i, w in enumerate(layers) for s in family.load_layer(i, w)]
        self.attentions = self._number(SelfAttention)
        self.crosses = self._number(CrossAttention)
        self.deltas = self._number(GatedDelta)
        self.head = self._load_head(weights) if self.leads else None

    def _number(self, kind: type[Numbered]) -> list[Numbered]:
        found = [sublayer for sublayer in self.sublayers if isinstance(sublayer, kind)]
        for index, sublayer in enumerate(found):
            sublayer.index = index
        return found

    def _load_head(self, weights: Weights) -> Packed:
        config = self.config
        norm = weights.norm(f"{config.prefix}.norm", config.epsilon, config.norm_offset)
        tied = not weights.has_linear("lm_head")
        head = weights.projection(f"{config.prefix}.embed_tokens" if tied else "lm_head", norm)
        return self.kernels.pack(replace(head, parts=[head.parts[0]._replace(module="lm_head")]))

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        heads = self.attentions[0].heads
        return len(self.attentions), heads.kv, heads.dim

    @property
    def block_bytes(self) -> int:
        return PagedKv.block_values(*self.kv_shape) * self.kernels.dtype.itemsize

    @property
    def slot_shape(self) -> tuple[int, int]:
        return len(self.deltas), sum(self.deltas[0].delta.slot_widths) if self.deltas else 0


class Decoder:
    """Fill the inputs and batches of `work`, then call `forward` or `absorb`."""

    def __init__(
        self,
        weights: DecoderWeights,
        room: Room,
        add_up: Callable[[Tensor], object] | None = None,
    ) -> None:
        kernels: Kernels = weights.kernels
        kv = PagedKv(room.blocks, *weights.kv_shape, zeros=kernels.buffer)
        # A table may be there twice, for rows that see all of it and for rows that see a part.
        cross_entries = 2 * (room.blocks * len(weights.attentions) + room.rows)
        self.caches = caches = Caches(
            kv,
            PagedBatch(room.rows, room.table_entries),
            PagedBatch(room.rows, cross_entries if weights.crosses else 0),
            kernels.buffer(room.slots, *weights.slot_shape, dtype=torch.float32),
        )
        width, leads = weights.config.hidden, weights.leads
        self.work = Workspace(kernels, room.rows, width, caches, add_up, leads)
        self._last = Workspace(kernels, room.sequences, width, caches, add_up, leads)

        # Only the rows that are sampled from go through the last feed-forward network.
        self.body, self.tail, self._absorption = (kernels.program() for _ in range(3))
        for sublayer in weights.sublayers:
            if sublayer is weights.sublayers[-1] and sublayer.row_local:
                sublayer.record(self.tail, self._last)
            else:
                sublayer.record(self.body, self.work)
        for cross in weights.crosses:
            cross.record_absorption(self._absorption, self.work)
        self.logits = torch.empty(room.sequences, 0)
        if weights.head:
            self.logits = self._last.buffer("logits", weights.head.outputs)
            self.tail.linear(self._last.hidden, weights.head, self.logits)
        self._kernels = kernels

    def forward(self, rows: int, wanted: Sequence[int], adapted: Adapted = ()) -> Tensor:
        """Logits for the wanted rows, which ascend. Valid until the next call."""
        self.body.run(rows, adapted)
        if wanted:
            picked = self._last.hidden[: len(wanted)]
            torch.index_select(self.work.hidden, 0, self._kernels.integers(wanted), out=picked)
            last = [(slice(i, i + 1), adapter) for i, adapter in _adapters_of(wanted, adapted)]
            self.tail.run(len(wanted), last)
        return self.logits[: len(wanted)]

    def absorb(self, rows: int, adapted: Adapted) -> None:
        """Turns the embeddings in `hidden` into the keys and values of cross-attention."""
        self._absorption.run(rows, adapted)

    def read_block(self, block: int, tokens: int) -> Tensor:
        return self.caches.kv.read(block, tokens)

    def write_block(self, block: int, kv: Tensor) -> None:
        self.caches.kv.write(block, kv)

    def copy_slot(self, source: int | None, target: int) -> None:
        """With no source, the target becomes the state of an empty sequence."""
        states = self.caches.states
        states[target] = 0 if source is None else states[source]

    def write_slot(self, slot: int, layer: int, values: Tensor) -> None:
        if values.shape != self.caches.states.shape[2:]:
            raise ValueError(f"a state of shape {tuple(values.shape)} does not fit this model")
        self.caches.states[slot, layer] = values


def _adapters_of(rows: Sequence[int], adapted: Adapted) -> list[tuple[int, object]]:
    ends = {span.stop - 1: adapter for span, adapter in adapted}
    return [(place, ends[row]) for place, row in enumerate(rows) if row in ends]
