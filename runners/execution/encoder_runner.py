"""The encoder-only runner: the tower and projector, with no LM, KV cache or sampler."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.interface import Kernels
from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import UnitData
from triptych.runners.layers.tower import EncoderPass, ShortProgram
from triptych.runners.layers.weight_loader import WeightLoader, read_lora_weights
from triptych.runners.loading.lora import lora_ranks

# This many patches keep a thread busy. A larger batch only delays its first unit.
PATCHES_PER_THREAD = 128


class EncoderRunner:
    """Turns batches of units into embeddings."""

    depth = 1  # How many threads may be in `encode` at once.
    refusal = ""  # Why it encodes no unit at all, if it does not.
    replays_short_passes = True
    _pause: Callable[[], None] | None = None

    def __init__(self, family: ModelFamily, kernels: Kernels, budget: int | None = None) -> None:
        """The budget is the patches in a batch, which one unit alone may exceed."""
        if family.encoder_spec is None:
            raise SetupError("a text-only model has no encoder; serve it without one")
        self.kernels = kernels
        self._spec = family.encoder_spec
        self.budget = budget or PATCHES_PER_THREAD * kernels.threads
        typical_patches = self._spec.patches(self._spec.typical_shape)
        self.typical_batch_units = max(1, self.budget // typical_patches)
        self._buffers: dict[str, Tensor] = {}  # EncoderPass reuses these from batch to batch.
        self._short_programs: dict[tuple[int, ...], ShortProgram] | None = None
        if self.replays_short_passes:
            self._short_programs = {}
        self._load(family)

    def _load(self, family: ModelFamily) -> None:
        weights = WeightLoader(family, self.kernels)
        with self.kernels.loading():
            self._tower = family.load_encoder(weights)
        self.tensor_names = weights.names_read

    def with_pauses(self, pause: Callable[[], None]) -> Self:
        """Returns a runner with the same weights and its own buffers, which calls `pause` between
        the tower's layers. This runner may encode during such a call."""
        twin = copy.copy(self)
        twin._buffers = {}
        twin._short_programs = None
        twin._pause = pause
        return twin

    def measure(self) -> float:
        """Returns the seconds for one unit, and pays first-use costs before any request does."""
        started = time.monotonic()
        shape = self._spec.typical_shape
        self.encode([UnitData(bytes(math.prod(shape)), shape)])
        return time.monotonic() - started

    def patches(self, unit: UnitData) -> int:
        """Counts a unit's patches. Raises ValueError for one that would fail its whole batch."""
        patches = self._spec.patches(unit.shape)
        if not patches or len(unit.data) != math.prod(unit.shape):
            raise ValueError(f"this model has no unit of {len(unit.data)} bytes as {unit.shape}")
        return patches

    def lora_bytes(self, part: bytes) -> int:
        return self.kernels.lora_bytes(lora_ranks(part))

    def load_lora(self, part: bytes) -> object:
        """Loads an adapter for `encode`. Safe to call from any thread."""
        return self.kernels.load_lora(read_lora_weights(part))

    def encode(self, units: Sequence[UnitData], adapter: object = None) -> list[Tensor]:
        """Returns an embedding of [rows, width] for each unit, in the kernels' type and memory."""
        arrays = (np.frombuffer(unit.data, np.uint8).reshape(unit.shape) for unit in units)
        tensors = [torch.from_numpy(np.require(array, requirements="W")) for array in arrays]
        return self.run_tower(tensors, adapter)

    def run_tower(self, units: Sequence[Tensor], adapter: object) -> list[Tensor]:
        run = EncoderPass(self.kernels, adapter, self._buffers, self._pause, self._short_programs)
        try:
            embeddings = self._tower.encode(units, run)
            # A cache that kept a view of one would keep the memory of its whole batch.
            return [x.clone() for x in embeddings] if len(units) > 1 else list(embeddings)
        finally:
            run.close()
