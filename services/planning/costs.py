"""The cost model: the seconds that a step takes, by its size."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triptych.services.runtime.step_times import StepSample

# A row has one price between two of these counts. The first rows are nearly free while the weights
# stream in, and where that ends differs from device to device.
ROW_KNOTS = (1, 4, 16, 64, 256, 1 << 30)
# How strongly a price leans on its neighbours'. It decides only where no step was measured.
SMOOTHING = 0.02


def _fit(
    terms: Sequence[Sequence[float]], samples: Sequence[StepSample], alike: range = range(0)
) -> list[float]:
    """Prices the terms so that none is negative, and the samples' relative errors are least.

    Neighbours among the prices in `alike` are drawn towards each other.
    """
    from scipy.optimize import nnls  # Slow to import, and only planning needs it.

    seconds = np.array([max(sample.seconds, 1e-7) for sample in samples])
    weights = np.sqrt([sample.steps for sample in samples])
    measured = np.array(terms, float) * (weights / seconds)[:, None]
    typical_price = np.median(seconds / [max(1, sample.size[0]) for sample in samples])
    differences = np.diff(np.eye(measured.shape[1])[alike], axis=0)
    matrix = np.vstack([measured, SMOOTHING / typical_price * differences])
    targets = np.pad(weights, (0, len(differences)))
    # Terms differ by many orders of magnitude, so each column is scaled to unit length.
    scale = np.linalg.norm(matrix, axis=0).clip(min=1e-12)
    prices, _ = nnls(matrix / scale, targets)
    return [float(price) for price in prices / scale]


def _row_spans(rows: float) -> list[float]:
    return [min(max(rows, low), high) - low for low, high in itertools.pairwise(ROW_KNOTS)]


@dataclass(frozen=True)
class LmCosts:
    """An LM replica's prices for a step, and the limits of its scheduler."""

    row_seconds: tuple[float, ...]  # A step with nothing but so many rows, at each of ROW_KNOTS.
    head: float  # Reading the LM head, if any row is sampled.
    sampled: float
    decode_key: float
    prefill_key: float
    kv_blocks: int
    max_sequences: int
    prefill_tokens: int
    prefill_tokens_beside_decodes: int

    @classmethod
    def fit(cls, samples: Sequence[StepSample], *limits: int) -> "LmCosts":
        """`limits` are the last four fields."""
        terms = [[1, *_row_spans(s.size[0]), min(1, s.size[1]), *s.size[1:]] for s in samples]
        first, *slopes, head, sampled, decode_key, prefill_key = _fit(
            terms, samples, range(1, len(ROW_KNOTS))
        )
        spans = np.diff(ROW_KNOTS) * slopes
        row_seconds = tuple(map(float, itertools.accumulate(spans, initial=first)))
        return cls(row_seconds, head, sampled, decode_key, prefill_key, *limits)

    def seconds(self, rows: Any, sampled: Any, decode_keys: Any, prefill_keys: Any) -> Any:
        """A step's time. It takes numbers, or arrays of them."""
        keys = self.decode_key * decode_keys + self.prefill_key * prefill_keys
        sampling = self.head * (sampled > 0) + self.sampled * sampled
        return np.interp(rows, ROW_KNOTS, self.row_seconds) + sampling + keys

    def prefill_seconds(self, tokens: Any, cached: Any) -> Any:
        """The time to prefill so many tokens after a cached prefix, with no other work."""
        steps = np.ceil(tokens / self.prefill_tokens)
        last = self.seconds(tokens / steps, 1, 0, tokens * (cached + tokens / 2))
        return last + (steps - 1) * self.seconds(tokens / steps, 0, 0, 0)


@dataclass(frozen=True)
class EncoderCosts:
    """An encoder's prices for a batch."""

    batch: float
    row: float
    row_squared: float  # Attention within a unit.
    typical_rows: float
    batch_units: int

    @classmethod
    def fit(cls, samples: Sequence[StepSample], batch_units: int) -> "EncoderCosts":
        units, rows = (sum(s.size[i] * s.steps for s in samples) for i in (0, 1))
        batch, row, squared = _fit([[1, *sample.size[1:]] for sample in samples], samples)
        return cls(batch, row, squared, rows / units, batch_units)

    def seconds(self, rows: Sequence[float]) -> float:
        """The time of a batch whose units have these rows."""
        return self.batch + sum(self.row * n + self.row_squared * n * n for n in rows)

    def unit_seconds(self, rows: Any) -> Any:
        """One unit's share of a full batch. It takes a number, or an array."""
        return self.batch / self.batch_units + self.row * rows + self.row_squared * rows * rows
