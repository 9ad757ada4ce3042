"""What a model asks of its arithmetic.

A model records its operations into a Program once, on buffers that it keeps. Each run then works
on the first so many rows of those buffers. Buffers are contiguous float32.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from torch import Tensor

from triptych.runners.kernels.paged import PagedBatch


class Activation(IntEnum):
    NONE = 0
    GELU_TANH = 1
    SWIGLU = 2  # The weight's first half of rows gates its second half.


@dataclass(frozen=True)
class Norm:
    """A layer norm if it has a shift, and an RMS norm if not."""

    gain: Tensor
    epsilon: float
    shift: Tensor | None = None


@dataclass(frozen=True)
class Projection:
    """activation(norm(x) @ weight.T + bias)"""

    weight: Tensor  # [outputs, inputs], in the checkpoint's own type
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation = Activation.NONE
    sensitive: bool = False  # Stays in float32 under int8.


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int


@dataclass(frozen=True)
class Attention:
    heads: Heads
    batch: PagedBatch
    pages: Tensor  # [blocks, kv_heads, 2, page], one layer of PagedKv.pages
    causal: bool
    rotation: Tensor | None = None  # [rows, head_dim]: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Program(Protocol):
    def linear(self, x: Tensor, weight: Any, out: Tensor, add: Tensor | None = None) -> None:
        """Records out = weight(x) + add, for a weight from Kernels.pack. `add` may be `out`."""

    def attention(self, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        """Records writing the rows' keys and values to their pages, and attending. Spoils qkv."""

    def run(self, rows: int) -> None: ...


class Kernels(Protocol):
    """One thread at a time may use a Kernels and its programs."""

    name: str
    threads: int

    def pack(self, projection: Projection) -> Any:
        """Copies a projection into the form that this implementation computes from."""

    def program(self) -> Program: ...
