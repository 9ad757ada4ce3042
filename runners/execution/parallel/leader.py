"""The first rank's decoder, which has the others repeat each of its calls."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from triptych.runners.backends.interface import LoraSpans
from triptych.runners.backends.paged_kv import PagedBatch
from triptych.runners.execution.parallel.group import TensorParallelGroup
from triptych.runners.interface.errors import DeviceLostError
from triptych.runners.layers.decoder import CacheConfig, Decoder, DecoderWeights
from triptych.runners.loading.shard import Shard


@dataclass(eq=False)
class SharedAdapter:
    """The leader's LoRA adapter, which is sent to the followers when a step first uses it."""

    local: object
    part: bytes  # The serialised weights, emptied once the followers have them.
    number: int = -1  # The adapter's id in commands.


def serialize_batch(batch: PagedBatch, rows: int) -> list[object]:
    spans = [(a.start, a.stop, b.start, b.stop) for a, b in batch.sequences]
    tables = batch.block_tables[: spans[-1][3] if spans else 0]
    return [batch.by_row[:, :rows].tobytes(), tables.tobytes(), spans]


class LeaderDecoder(Decoder):
    """A Decoder that sends each call, with its inputs, to the followers."""

    def __init__(
        self, weights: DecoderWeights, cache_config: CacheConfig, group: TensorParallelGroup
    ) -> None:
        super().__init__(weights, cache_config, group.all_reduce)
        self._group, self._numbers, self._dropped = group, itertools.count(), deque[int]()
        config, size = weights.config, group.shard.size
        shards = (Shard(rank, size) for rank in range(size))
        self._heads = [shard.heads(config.heads, config.kv_heads)[1] for shard in shards]
        with self._in_lockstep():
            group.commands.send(*astuple(cache_config))
            group.commands.all_gather(torch.zeros(1))  # Each follower has loaded its shard.

    @contextlib.contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Turns a failure into DeviceLostError, since the ranks then disagree on what is next."""
        try:
            yield
        except Exception as error:
            raise DeviceLostError(f"its tensor-parallel group has failed: {error}") from error

    def _broadcast_step(
        self, name: str, rows: int, wanted: Sequence[int], lora_spans: LoraSpans
    ) -> LoraSpans:
        send = self._group.commands.send
        while self._dropped:
            send("drop_lora", self._dropped.popleft())
        for _, adapter in lora_spans:
            if adapter.part:
                adapter.number = next(self._numbers)
                send("load_lora", adapter.number, adapter.part)
                adapter.part = b""
                weakref.finalize(adapter, self._dropped.append, adapter.number)
        spans = [(span.start, span.stop, adapter.number) for span, adapter in lora_spans]
        batches = [serialize_batch(b, rows) for b in (self.caches.batch, self.caches.cross_batch)]
        send(name, rows, list(wanted), spans, batches)
        for tensor in self.workspace.inputs.values():
            self._group.broadcast(tensor[:rows])
        return [(span, adapter.local) for span, adapter in lora_spans]

    def forward(self, rows: int, wanted: Sequence[int], lora_spans: LoraSpans = ()) -> Tensor:
        with self._in_lockstep():
            local_spans = self._broadcast_step("forward", rows, wanted, lora_spans)
            return super().forward(rows, wanted, local_spans)

    def write_cross_kv(self, rows: int, lora_spans: LoraSpans) -> None:
        with self._in_lockstep():
            local_spans = self._broadcast_step("write_cross_kv", rows, (), lora_spans)
            super().write_cross_kv(rows, local_spans)

    def read_block(self, block: int, tokens: int) -> Tensor:
        """Gathers a block from all the ranks, with each KV head once."""
        with self._in_lockstep():
            self._group.transfers.send(block, tokens)
            parts = self._group.transfers.all_gather(super().read_block(block, tokens))
        return torch.cat(list(dict(zip(self._heads, parts, strict=True)).values()), dim=3)

    def write_block(self, block: int, kv: Tensor) -> None:
        if kv.ndim != 5 or kv.shape[3] != self._heads[-1].stop:
            raise ValueError(f"KV of shape {tuple(kv.shape)} does not fit this model")
        super().write_block(block, kv[:, :, :, : len(self._heads[0])])
        self._send("write_block", kv.to(self.workspace.hidden).contiguous(), block)

    def write_state(self, slot: int, layer: int, values: Tensor) -> None:
        super().write_state(slot, layer, values)
        self._send("write_state", self.caches.states[slot, layer], slot, layer)

    def _send(self, name: str, tensor: Tensor, *place: int) -> None:
        with self._in_lockstep():
            self._group.commands.send(name, tuple(tensor.shape), *place)
            self._group.broadcast(tensor)

    def copy_state(self, source: int | None, target: int) -> None:
        with self._in_lockstep():
            self._group.commands.send("copy_state", source, target)
        super().copy_state(source, target)
