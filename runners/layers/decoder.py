"""A decoder: a family's sublayers, recorded on the buffers and caches of one rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from triptych.runners.backends.interface import (
    Kernels,
    LoraSpans,
    Norm,
    PackedLinear,
    Scale,
    allocate_kv,
)
from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.backends.paged_kv import PagedKv
from triptych.runners.layers.attention import CrossAttention, KvLayer
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.gated_delta import GatedDeltaNet
from triptych.runners.layers.mtp import MtpHead
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Caches, Sublayer, Workspace
from triptych.runners.loading.shard import Shard

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class CacheConfig:
    """The capacity of a step's buffers and of the KV and recurrent-state pools."""

    rows: int
    logit_rows: int
    table_entries: int
    blocks: int
    slots: int = 0
    window_blocks: int = 0


class LayerSource(Protocol):
    """The part of a model family that builds its decoder."""

    decoder: DecoderConfig

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]: ...

    def load_mtp_head(self, weights: WeightLoader) -> MtpHead | None: ...


class DecoderLayers:
    """One rank's sublayers, and the shapes of the caches that they need."""

    sublayers: Sequence[Sublayer]
    head: PackedLinear | None  # Only the first rank has it.
    is_leader = True
    mtp_head: MtpHead | None = None
    norm: Norm  # The last norm, which only an MTP head needs apart from the LM head.

    def __init__(self, config: DecoderConfig, kernels: Kernels, parts: Sequence[object]) -> None:
        """`parts` includes every layer that keeps anything between steps."""

        def of_kind(kind: type[Kind]) -> list[Kind]:
            return [part for part in parts if isinstance(part, kind)]

        self.config, self.kernels = config, kernels
        self.attentions = [layer for layer in of_kind(KvLayer) if not layer.windowed]
        self.window_attentions = [layer for layer in of_kind(KvLayer) if layer.windowed]
        self.cross_attentions, self.delta_layers = of_kind(CrossAttention), of_kind(GatedDeltaNet)
        for layers in (
            self.attentions,
            self.window_attentions,
            self.cross_attentions,
            self.delta_layers,
        ):
            _number(layers)

    def kv_shape(self, windowed: bool) -> tuple[int, int, int]:
        layers = self.window_attentions if windowed else self.attentions
        return (len(layers), layers[0].heads.kv, layers[0].heads.dim) if layers else (0, 0, 0)

    def block_bytes(self, windowed: bool) -> int:
        return PagedKv.block_values(*self.kv_shape(windowed)) * self.kernels.kv_dtype.itemsize

    @property
    def slot_shape(self) -> tuple[int, int]:
        layers = self.delta_layers
        return len(layers), sum(layers[0].delta.slot_widths) if layers else 0

    def pool_heads(self, shard: Shard) -> list[range | None]:
        """Returns a rank's KV heads in each page pool. Every rank has all of a pool with None."""
        firsts = [
            layers[0].all_heads for layers in (self.attentions, self.window_attentions) if layers
        ]
        heads: list[range | None] = [shard.heads(each.queries, each.kv)[1] for each in firsts]
        return heads + [None] * bool(self.delta_layers)

    def allocate(self, config: CacheConfig) -> Caches:
        rows = config.rows
        # A table may be there twice, for rows that see all of it and for rows that see a part.
        cross_entries = 2 * (config.blocks * len(self.attentions) + rows)
        return Caches(
            allocate_kv(self.kernels, config.blocks, *self.kv_shape(False)),
            PagedBatch(rows, config.table_entries),
            PagedBatch(rows, cross_entries if self.cross_attentions else 0),
            self.kernels.buffer(config.slots, *self.slot_shape, dtype=torch.float32),
            allocate_kv(self.kernels, config.window_blocks, *self.kv_shape(True)),
            PagedBatch(rows, config.table_entries if self.window_attentions else 0),
        )


class DecoderWeights(DecoderLayers):
    """Loads a native family's layers."""

    def __init__(self, family: LayerSource, weights: WeightLoader) -> None:
        config, self.is_leader = family.decoder, weights.shard.rank == 0
        layers = weights.layers(f"{config.prefix}.layers", config.layers)
        self.sublayers = [s for i, w in enumerate(layers) for s in family.load_layer(i, w)]
        # Loaded even with speculation off, so that all of a model's replicas have pages alike.
        self.mtp_head = family.load_mtp_head(weights)
        drafting: Sequence[Sublayer] = self.mtp_head.sublayers if self.mtp_head else []
        super().__init__(config, weights.kernels, [*self.sublayers, *drafting])
        name = f"{config.prefix}.norm"
        self.norm = weights.norm(name, config.hidden, config.epsilon, config.norm_offset)
        self.head = self._load_head(weights) if self.is_leader else None

    def _load_head(self, weights: WeightLoader) -> PackedLinear:
        config, prefix = self.config, self.config.prefix
        norm = None if self.mtp_head else self.norm  # An MTP head puts its own norm before this.
        if weights.has_linear("lm_head"):
            head = weights.projection({"lm_head": (config.vocab_size, config.hidden)}, norm)
        else:  # It is tied: check_tensors has refused a checkpoint that is not.
            head = weights.projection({f"{prefix}.embed_tokens": config.embedding_shape}, norm)
        parts = [head.parts[0]._replace(module="lm_head")]
        return self.kernels.pack(replace(head, parts=parts, least_bits=8))


class Decoder:
    """One rank's recorded decoder. Fill `workspace`, then call `forward` or `write_cross_kv`."""

    def __init__(
        self,
        weights: DecoderLayers,
        cache_config: CacheConfig,
        all_reduce: Callable[[Tensor], object] | None = None,
    ) -> None:
        self._kernels = kernels = weights.kernels
        rows, logit_rows = cache_config.rows, cache_config.logit_rows
        self.caches = caches = weights.allocate(cache_config)
        width, is_leader = weights.config.hidden, weights.is_leader
        self.workspace = Workspace(kernels, rows, width, caches, all_reduce, is_leader)
        self._last = Workspace(kernels, logit_rows, width, caches, all_reduce, is_leader)

        # Only the rows that are sampled from go through the last feed-forward network.
        self.body, self.tail, self._cross_kv = (kernels.program() for _ in range(3))
        for sublayer in weights.sublayers:
            if sublayer is weights.sublayers[-1] and sublayer.row_local and not weights.mtp_head:
                sublayer.record(self.tail, self._last)
            else:
                sublayer.record(self.body, self.workspace)
        for cross in weights.cross_attentions:
            cross.record_cross_kv(self._cross_kv, self.workspace)
        self.logits = torch.empty(logit_rows, 0)
        self._mtp_body, self._mtp_tail, last = (
            kernels.program(),
            kernels.program(),
            self._last.hidden,
        )
        if mtp_head := weights.mtp_head:
            mtp_head.record(self._mtp_body, self.workspace, weights.norm)
            self.tail.normalize(last, weights.norm, last)
            self._mtp_tail.normalize(last, mtp_head.norm, last)
        if weights.head:
            self.logits = self._last.buffer("logits", weights.head.outputs)
            for tail in (self.tail, self._mtp_tail):
                tail.linear(last, weights.head, self.logits)
                scale = Scale(weights.config.logit_scale, softcap=weights.config.logit_softcap)
                if scale != Scale():
                    tail.scale(self.logits, scale, self.logits)

    def forward(self, rows: int, wanted: Sequence[int], lora_spans: LoraSpans = ()) -> Tensor:
        """Returns logits for the `wanted` rows, which ascend. They last until the next call."""
        self.body.run(rows, lora_spans)
        return Decoder.logits_of(self, wanted, lora_spans)

    def logits_of(self, wanted: Sequence[int], lora_spans: LoraSpans = ()) -> Tensor:
        """Returns logits for more rows of the last `forward`, in place of the earlier ones."""
        if wanted:
            self._pick(wanted)
            last = [(slice(i, i + 1), adapter) for i, adapter in _adapters_of(wanted, lora_spans)]
            self.tail.run(len(wanted), last)
        return self.logits[: len(wanted)]

    def draft(self, rows: int, wanted: Sequence[int]) -> Tensor:
        """Runs the MTP head on the last `forward`'s rows, once the input "next" is filled."""
        self._mtp_body.run(rows)
        if wanted:
            self._pick(wanted)
            self._mtp_tail.run(len(wanted))
        return self.logits[: len(wanted)]

    def _pick(self, rows: Sequence[int]) -> None:
        picked = self._last.hidden[: len(rows)]
        if rows == range(len(rows)):  # As in decoding, which then uploads no indices.
            picked.copy_(self.workspace.hidden[: len(rows)])
        else:
            torch.index_select(self.workspace.hidden, 0, self._kernels.integers(rows), out=picked)

    def write_cross_kv(self, rows: int, lora_spans: LoraSpans) -> None:
        """Turns the embeddings in `hidden` into the keys and values of cross-attention."""
        self._cross_kv.run(rows, lora_spans)

    def synchronize(self) -> None:
        """Waits for the work that is queued on the device, by reading a value back from it."""
        self.workspace.hidden[0, 0].item()

    def copy_state(self, source: int | None, target: int) -> None:
        """Copies a recurrent-state slot. With no source, resets the target to an empty sequence."""
        states = self.caches.states
        states[target] = 0 if source is None else states[source]


def _number(layers: Sequence[KvLayer | CrossAttention | GatedDeltaNet]) -> None:
    for index, layer in enumerate(layers):
        layer.index = index


def _adapters_of(rows: Sequence[int], lora_spans: LoraSpans) -> list[tuple[int, object]]:
    if not lora_spans:
        return []
    by_row = {row: adapter for span, adapter in lora_spans for row in range(span.start, span.stop)}
    return [(place, by_row[row]) for place, row in enumerate(rows) if row in by_row]
