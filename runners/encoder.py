"""The encoder-only runner: the tower and projector, with no LM, KV cache or sampler."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.errors import SetupError
from triptych.runners.kernels.interface import Kernels
from triptych.runners.models.family import Family, UnitData
from triptych.runners.weights import Weights

# One unit splits well over this many threads. A larger batch only delays its first unit.
THREADS_PER_UNIT = 8


class EncoderRunner:
    def __init__(self, family: Family, kernels: Kernels, max_units: int | None = None) -> None:
        if family.vision is None:
            raise SetupError("a text-only model has no encoder; serve it without one")
        weights = Weights(family.checkpoint)
        self.kernels = kernels
        self.max_units = max_units or -(-kernels.threads // THREADS_PER_UNIT)
        self._shape = family.vision.unit_shape
        self._tower = family.vision.load_tower(weights, kernels, self.max_units)
        self.tensor_names = weights.names_read

    def measure(self) -> float:
        """Seconds for one unit. Also pays for first-use costs before any request does."""
        started = time.monotonic()
        self.encode([UnitData(bytes(math.prod(self._shape)), self._shape)])
        return time.monotonic() - started

    def check(self, unit: UnitData) -> None:
        """Raises ValueError for a unit that would fail its whole batch."""
        if unit.shape != self._shape or len(unit.data) != math.prod(self._shape):
            raise ValueError(f"expected {self._shape}, not {len(unit.data)} bytes as {unit.shape}")

    def encode(self, units: Sequence[UnitData]) -> list[Tensor]:
        """A [tokens, hidden] embedding for each of at most max_units units."""
        data = bytearray().join(unit.data for unit in units)
        batch = torch.frombuffer(data, dtype=torch.uint8).view(len(units), *self._shape)
        return list(self._tower.encode(batch))
