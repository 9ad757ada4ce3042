"""A decoder: a family's sublayers, recorded on the buffers and caches of one rank."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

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
from triptych.runners.backends.paged_batch import PagedBatch, PickedBatch
from triptych.runners.backends.paged_kv import block_values
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.layers.attention import AttentionBase, CrossAttention
from triptych.runners.layers.cached_layer import CachedLayer, LayerSpec
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.mtp import MtpHead
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Caches, Sublayer, Workspace
from triptych.runners.loading.shard import Shard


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

    @property
    def embedding_width(self) -> int: ...

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]: ...

    def load_mtp_head(self, weights: WeightLoader) -> MtpHead | None: ...


class DecoderLayers:
    """One rank's sublayers, and the shapes of the caches that they need."""

    sublayers: Sequence[Sublayer]
    head: PackedLinear | None  # Only the first rank has it, and a pooling head may lack it.
    is_leader = True
    mtp_head: MtpHead | None = None
    norm: Norm  # The last norm, which the head has fused in, unless there is an MTP head.

    def __init__(self, config: DecoderConfig, kernels: Kernels, parts: Sequence[object]) -> None:
        """`parts` includes every layer that keeps anything between steps."""
        self.config = config
        self.kernels = kernels
        self.cross_attentions = [part for part in parts if isinstance(part, CrossAttention)]
        self.specs: dict[KvKind, list[LayerSpec]] = {kind: [] for kind in KvKind}
        for part in parts:
            if isinstance(part, CachedLayer):
                alike = self.specs[part.spec.kind]
                part.index = len(alike)
                alike.append(part.spec)

    def page_shape(self, kind: KvKind) -> tuple[int, ...]:
        """Returns the number of a kind's layers, and then the shape in their spec."""
        if specs := self.specs[kind]:
            return len(specs), *specs[0].shape
        return (0, 0) if kind is KvKind.RECURRENT else (0, 0, 0)

    def page_bytes(self, kind: KvKind) -> int:
        """Returns the size of one block or slot, over all of a kind's layers."""
        if kind is KvKind.RECURRENT:
            return math.prod(self.page_shape(kind)) * torch.float32.itemsize
        return block_values(*self.page_shape(kind)) * self.kernels.kv_dtype.itemsize

    def pool_heads(self, shard: Shard) -> list[range | None]:
        """Returns a rank's KV heads in each page pool. Every rank has all of a pool with None."""
        pools = (specs for kind, specs in self.specs.items() if kind is not KvKind.CROSS)
        heads = (specs[0].all_heads for specs in pools if specs)
        return [shard.heads(each.queries, each.kv)[1] if each else None for each in heads]

    def allocate(self, config: CacheConfig) -> Caches:
        rows = config.rows
        kernels = self.kernels
        # A table may be there twice, for rows that see all of it and for rows that see a part.
        cross_entries = 2 * (config.blocks * len(self.specs[KvKind.FULL]) + rows)
        slot_shape = self.page_shape(KvKind.RECURRENT)
        return Caches(
            kv=allocate_kv(kernels, config.blocks, *self.page_shape(KvKind.FULL)),
            batch=PagedBatch(rows, config.table_entries),
            cross_batch=PagedBatch(rows, cross_entries if self.specs[KvKind.CROSS] else 0),
            states=kernels.buffer(config.slots, *slot_shape, dtype=torch.float32),
            window_kv=allocate_kv(kernels, config.window_blocks, *self.page_shape(KvKind.WINDOW)),
            window_batch=PagedBatch(rows, config.table_entries if self.specs[KvKind.WINDOW] else 0),
        )


class DecoderWeights(DecoderLayers):
    """Loads a native family's layers."""

    def __init__(self, family: LayerSource, weights: WeightLoader) -> None:
        config = family.decoder
        self.is_leader = weights.shard.rank == 0
        layers = weights.layers(f"{config.prefix}.layers", config.layers)
        with weights.kernels.loading():
            self.sublayers = [s for i, w in enumerate(layers) for s in family.load_layer(i, w)]
            # Loaded even with speculation off, so that all of a model's replicas have pages alike.
            self.mtp_head = family.load_mtp_head(weights)
        drafting: Sequence[Sublayer] = self.mtp_head.sublayers if self.mtp_head else []
        super().__init__(config, weights.kernels, [*self.sublayers, *drafting])
        name = f"{config.prefix}.norm"
        self.norm = weights.norm(name, config.hidden, config.epsilon, config.norm_offset)
        with weights.kernels.loading():
            self.head = self._load_head(weights) if self.is_leader else None

    def _load_head(self, weights: WeightLoader) -> PackedLinear | None:
        config = self.config
        if pooling := config.pooling_head:
            if not pooling.module:
                return None
            head = weights.projection({pooling.module: (pooling.width, config.hidden)}, self.norm)
            return self.kernels.pack(replace(head, least_bits=32))
        norm = None if self.mtp_head else self.norm  # An MTP head puts its own norm before this.
        if weights.has_linear("lm_head"):
            head = weights.projection({"lm_head": (config.vocab_size, config.hidden)}, norm)
        else:  # The head is tied: check_tensors has refused a checkpoint that is not.
            head = weights.projection(
                {f"{config.prefix}.embed_tokens": config.embedding_shape}, norm
            )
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
        logit_rows = cache_config.logit_rows
        self.caches = caches = weights.allocate(cache_config)
        width = weights.config.hidden
        is_leader = weights.is_leader
        self.workspace = Workspace(kernels, cache_config.rows, width, caches, all_reduce, is_leader)

        # Only the rows that are sampled from go through the last sublayers that keep nothing. In
        # most models that is one feed-forward network, and in Gemma 4 each layer that shares KV.
        in_body = list(weights.sublayers)
        in_tail: list[Sublayer] = []
        while in_body and in_body[-1].row_local and not weights.mtp_head:
            in_tail.insert(0, in_body.pop())
        self._picked_batches: list[PickedBatch] = []
        if any(isinstance(sublayer, AttentionBase) for sublayer in in_tail):
            batch = PickedBatch(caches.batch, logit_rows)
            window_batch = PickedBatch(caches.window_batch, logit_rows)
            self._picked_batches = [batch, window_batch]
            caches = replace(caches, batch=batch, window_batch=window_batch)
        self._last = Workspace(kernels, logit_rows, width, caches, all_reduce, is_leader)

        self.body, self.tail, self._cross_kv = (kernels.program() for _ in range(3))
        for sublayer in in_body:
            sublayer.record(self.body, self.workspace)
        for sublayer in in_tail:
            sublayer.record(self.tail, self._last)
        self._picked_inputs = [
            (self.workspace.input(name, picked.shape[1]), picked)
            for name, picked in self._last.inputs.items()
        ]
        for cross in weights.cross_attentions:
            cross.record_cross_kv(self._cross_kv, self.workspace)
        self.logits = torch.empty(logit_rows, 0)
        self._mtp_body = kernels.program()
        self._mtp_tail = kernels.program()
        last = self._last.hidden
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
        elif is_leader:  # The "logits" of a pooling head with no module are the hidden states.
            self.logits = self._last.buffer("logits", width)
            self.tail.normalize(last, weights.norm, self.logits)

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
        """Copies these rows of the step to the tail's inputs."""
        count = len(rows)
        if rows == range(count):  # As in decoding, which then uploads no indices.
            for source, picked in self._picked_inputs:
                picked[:count] = source[:count]
        else:
            indices = self._kernels.integers(rows)
            for source, picked in self._picked_inputs:
                torch.index_select(source, 0, indices, out=picked[:count])
        for batch in self._picked_batches:
            batch.pick(rows)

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


def _adapters_of(rows: Sequence[int], lora_spans: LoraSpans) -> list[tuple[int, object]]:
    if not lora_spans:
        return []
    by_row = {row: adapter for span, adapter in lora_spans for row in range(span.start, span.stop)}
    return [(place, by_row[row]) for place, row in enumerate(rows) if row in by_row]
