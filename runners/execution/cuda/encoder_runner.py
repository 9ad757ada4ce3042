"""The encoder-only runner for GPUs. It has no KV cache, sampler or graphs."""

import itertools
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.cuda.device import Event, Gpu
from triptych.runners.backends.cuda.kernels import MAX_BATCH_PATCHES, GpuKernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import DeviceLostError
from triptych.runners.interface.media import UnitData

ALIGNMENT = 64


class PinnedBufferRing:
    """A ring of pinned buffers, through which units are copied to the device.

    In an LM, sampling makes the host wait for each step, and so for its inputs' copy. Nothing here
    does, so each slot keeps the event of the last copy out of it, and is not written before that.
    """

    def __init__(self, gpu: Gpu, slots: int) -> None:
        self._gpu = gpu
        self._slot_order = itertools.cycle(range(slots))
        self._buffers = [gpu.pinned(0, dtype=torch.uint8)] * slots
        self._events: list[Event | None] = [None] * slots

    def stage(self, units: Sequence[UnitData]) -> tuple[list[Tensor], Event]:
        """Starts copying units to the device. The copies are complete after the event."""
        sizes = (-(-len(unit.data) // ALIGNMENT) * ALIGNMENT for unit in units)
        *starts, total = itertools.accumulate(sizes, initial=0)
        if event := self._events[slot := next(self._slot_order)]:
            event.synchronize()
        if len(self._buffers[slot]) < total:
            self._buffers[slot] = self._gpu.pinned(total, dtype=torch.uint8)
        buffer = self._buffers[slot][:total]
        places = list(zip(units, starts, strict=True))
        for unit, start in places:
            buffer.numpy()[start : start + len(unit.data)] = np.frombuffer(unit.data, np.uint8)
        copy, event = self._gpu.copy_in(buffer)
        self._events[slot] = event
        return [copy[at : at + len(unit.data)].view(unit.shape) for unit, at in places], event


class GpuEncoderRunner(EncoderRunner):
    """Encodes on a GPU, for two threads: one stages and queues a batch while the other's runs."""

    kernels: GpuKernels
    depth = 2
    replays_short_passes = False

    def __init__(
        self, family: ModelFamily, kernels: GpuKernels, budget: int = MAX_BATCH_PATCHES
    ) -> None:
        super().__init__(family, kernels, budget)
        self._ring = PinnedBufferRing(kernels.gpu, self.depth + 1)
        self._launch_lock = threading.Lock()
        self.measure()  # The first run compiles kernels, so it says nothing of the speed.

    def encode(self, units: Sequence[UnitData], adapter: object = None) -> list[Tensor]:
        try:
            with self._launch_lock:
                staged, copied = self._ring.stage(units)
                copied.wait()
                embeddings = self.run_tower(staged, adapter)
                done = self.kernels.gpu.event()
            done.synchronize()
        except torch.AcceleratorError as error:
            raise DeviceLostError(str(error)) from error
        return embeddings
