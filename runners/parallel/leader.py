"""The first rank's decoder, which has the others repeat each of its calls."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from triptych.runners.errors import DeviceLostError
from triptych.runners.kernels.interface import Adapted
from triptych.runners.kernels.paged import PagedBatch
from triptych.runners.layers.decoder import Decoder, DecoderWeights, Room
from triptych.runners.parallel.group import Group
from triptych.runners.shard import Shard


@dataclass(eq=False)
class SharedAdapter:
    local: object
    part: bytes  # Emptied once the followers have it.
    number: int = -1


def describe(batch: PagedBatch, rows: int) -> list[object]:
    spans = [(a.start, a.stop, b.start, b.stop) for a, b in batch.sequences]
    tables = batch.block_tables[: spans[-1][3] if spans else 0]
    return [batch.by_row[:, :rows].tobytes(), tables.tobytes(), spans]


class LeadingDecoder(Decoder):
    def __init__(self, weights: DecoderWeights, room: Room, group: Group) -> None:
        super().__init__(weights, room, group.add_up)
        self._group, self._numbers, self._dropped = group, itertools.count(), deque[int]()
        config, size = weights.config, group.shard.size
        self._heads = [
            Shard(rank, size).heads(config.heads, config.kv_heads)[1] for rank in range(size)
        ]
        with self._together():
            group.commands.say(*astuple(room))
            group.commands.gather(torch.zeros(1))  # Each follower has loaded its shard.

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """After a failure in here, the ranks no longer agree on what comes next."""
        try:
            yield
        except Exception as error:
            raise DeviceLostError(f"its tensor-parallel group has failed: {error}") from error

    def _announce(self, name: str, rows: int, wanted: Sequence[int], adapted: Adapted) -> Adapted:
        say = self._group.commands.say
        while self._dropped:
            say("drop", self._dropped.popleft())
        for _, adapter in adapted:
            if adapter.part:
                adapter.number = next(self._numbers)
                say("adapt", adapter.number, adapter.part)
                adapter.part = b""
                weakref.finalize(adapter, self._dropped.append, adapter.number)
        spans = [(span.start, span.stop, adapter.number) for span, adapter in adapted]
        batches = [describe(batch, rows) for batch in (self.caches.batch, self.caches.cross_batch)]
        say(name, rows, list(wanted), spans, batches)
        for tensor in self.work.inputs.values():
            self._group.share(tensor[:rows])
        return [(span, adapter.local) for span, adapter in adapted]

    def forward(self, rows: int, wanted: Sequence[int], adapted: Adapted = ()) -> Tensor:
        with self._together():
            return super().forward(rows, wanted, self._announce("forward", rows, wanted, adapted))

    def absorb(self, rows: int, adapted: Adapted) -> None:
        with self._together():
            super().absorb(rows, self._announce("absorb", rows, (), adapted))

    def read_block(self, block: int, tokens: int) -> Tensor:
        """With all the KV heads, each once."""
        with self._together():
            self._group.transfers.say(block, tokens)
            parts = self._group.transfers.gather(super().read_block(block, tokens))
        return torch.cat(list(dict(zip(self._heads, parts, strict=True)).values()), dim=3)

    def write_block(self, block: int, kv: Tensor) -> None:
        if kv.ndim != 5 or kv.shape[3] != self._heads[-1].stop:
            raise ValueError(f"KV of shape {tuple(kv.shape)} does not fit this model")
        super().write_block(block, kv[:, :, :, : len(self._heads[0])])
        self._send("write_block", kv.to(self.work.hidden).contiguous(), block)

    def write_slot(self, slot: int, layer: int, values: Tensor) -> None:
        super().write_slot(slot, layer, values)
        self._send("write_slot", self.caches.states[slot, layer], slot, layer)

    def _send(self, name: str, tensor: Tensor, *place: int) -> None:
        with self._together():
            self._group.commands.say(name, tuple(tensor.shape), *place)
            self._group.share(tensor)

    def copy_slot(self, source: int | None, target: int) -> None:
        with self._together():
            self._group.commands.say("copy_slot", source, target)
        super().copy_slot(source, target)
