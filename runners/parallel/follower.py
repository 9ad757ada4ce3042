"""A rank other than the first. It has its shard of the layers and of the KV, and nothing else."""

import os
import threading
from typing import Any, NoReturn

import numpy as np
import torch

from triptych.runners.kernels.interface import Kernels
from triptych.runners.kernels.paged import PagedBatch
from triptych.runners.layers.decoder import Decoder, DecoderWeights, Room
from triptych.runners.models.family import Generator
from triptych.runners.parallel.group import Group
from triptych.runners.weights import Weights, read_low_ranks


class Follower:
    def __init__(self, family: Generator, kernels: Kernels, group: Group) -> None:
        self._kernels, self._group, config = kernels, group, family.decoder
        weights = DecoderWeights(family, Weights(family, kernels, group.shard))
        self._decoder = Decoder(weights, Room(*group.commands.hear()), group.add_up)
        self._heads = group.shard.heads(config.heads, config.kv_heads)[1]
        self._adapters: dict[int, object] = {}
        group.commands.gather(torch.zeros(1))

    def follow(self) -> NoReturn:
        """Raises once the leader has gone."""
        threading.Thread(target=self._serve_reads, name="transfers", daemon=True).start()
        decoder, group = self._decoder, self._group
        while True:
            match group.commands.hear():
                case ["forward", rows, wanted, adapted, batches]:
                    decoder.forward(rows, wanted, self._take_inputs(rows, adapted, batches))
                case ["absorb", rows, _, adapted, batches]:
                    decoder.absorb(rows, self._take_inputs(rows, adapted, batches))
                case ["write_block", shape, block]:
                    group.share(kv := self._kernels.buffer(*shape))
                    decoder.write_block(block, kv[:, :, :, self._heads.start : self._heads.stop])
                case ["write_slot", _, slot, layer]:
                    group.share(decoder.caches.states[slot, layer])
                case ["copy_slot", source, target]:
                    decoder.copy_slot(source, target)
                case ["adapt", number, part]:
                    self._adapters[number] = self._kernels.adapt(read_low_ranks(part))
                case ["drop", number]:
                    del self._adapters[number]

    def _take_inputs(self, rows: int, adapted: list[Any], batches: list[Any]) -> list[Any]:
        caches = self._decoder.caches
        for batch, described in zip((caches.batch, caches.cross_batch), batches, strict=True):
            _restore(batch, rows, *described)
        for tensor in self._decoder.work.inputs.values():
            self._group.share(tensor[:rows])
        return [(slice(start, stop), self._adapters[number]) for start, stop, number in adapted]

    def _serve_reads(self) -> None:
        transfers = self._group.transfers
        try:
            while True:
                transfers.gather(self._decoder.read_block(*transfers.hear()))
        finally:
            os._exit(1)  # Or the leader would wait for a block that never comes.


def _restore(batch: PagedBatch, rows: int, by_row: bytes, tables: bytes, spans: list[Any]) -> None:
    batch.by_row[:, :rows] = np.frombuffer(by_row, np.int32).reshape(-1, rows)
    batch.block_tables[: len(tables) // 4] = np.frombuffer(tables, np.int32)
    batch.sequences = [(slice(*span[:2]), slice(*span[2:])) for span in spans]
