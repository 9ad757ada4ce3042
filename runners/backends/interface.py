"""What a model asks of its arithmetic.

A model records its operations into a Program once, on buffers that it keeps. Each run then works
on the first so many rows of those buffers, which come from `Kernels.buffer`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from triptych.runners.backends.paged_kv import PagedBatch
from triptych.runners.loading.quantized_weight import QuantizedWeight


class Activation(IntEnum):
    NONE = 0
    GELU_TANH = 1
    SWIGLU = 2  # The weight's first half of rows gates its second half.
    GELU = 3
    QUICK_GELU = 4


@dataclass(frozen=True)
class Norm:
    """A layer norm if it has a shift, and an RMS norm if not."""

    gain: Tensor
    epsilon: float
    shift: Tensor | None = None


class ModuleSlice(NamedTuple):
    """Where some of a projection's rows came from, so that an adapter can follow them."""

    module: str
    rows: Sequence[int]
    columns: range


@dataclass(frozen=True)
class Projection:
    """activation(norm(x) @ weight.T + bias)"""

    weight: Tensor | QuantizedWeight  # [outputs, inputs], in the checkpoint's own type
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation = Activation.NONE
    sensitive: bool = False  # Stays in float32 under int8.
    parts: Sequence[ModuleSlice] = ()


class PackedLinear(Protocol):
    @property
    def outputs(self) -> int: ...


# An adapter, by module: the `down` and `up` matrices whose product is added to its weight.
LoraWeights = Mapping[str, tuple[Tensor, Tensor]]
# Rows of a run, and their adapter from `Kernels.adapt`.
LoraSpans = Sequence[tuple[slice, Any]]


def fuse_lora(parts: Sequence[ModuleSlice], adapter: LoraWeights) -> tuple[Tensor, Tensor] | None:
    """One `down` and `up` for a projection that was joined from several modules."""
    if not any(part.module in adapter for part in parts):
        return None
    downs, ups = [], []
    for module, rows, columns in parts:
        down, up = adapter.get(module, (torch.zeros(0, columns.stop), None))
        downs.append(down[:, columns.start : columns.stop])
        ups.append(torch.zeros(len(rows), 0) if up is None else up[list(rows)])
    return torch.cat(downs), torch.block_diag(*ups)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int


@dataclass(frozen=True)
class Attention:
    """For cross-attention, one operation has no query heads, and another does not store."""

    heads: Heads
    batch: PagedBatch
    pages: Tensor  # [blocks, kv_heads, 2, page], one layer of PagedKv.pages
    rotation: Tensor | None = None  # [rows, rotary_dim]: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    stores: bool = True

    @property
    def width(self) -> int:
        return (self.heads.queries + 2 * self.heads.kv * self.stores) * self.heads.dim


@dataclass(frozen=True)
class Scale:
    """x * factor * gate, or with the gate's sigmoid."""

    factor: float = 1.0
    gate: Tensor | None = None  # [rows, 1], or as wide as x
    sigmoid: bool = False


@dataclass(frozen=True)
class FusedMoe:
    experts: Any  # From Kernels.pack_experts.
    chosen: int
    renormalize: bool


@dataclass(frozen=True)
class GatedDeltaRule:
    """A gated delta layer. csrc/delta.h gives the layout of a row and of a slot."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    filter: Tensor  # [taps, channels]
    rates: Tensor  # [heads]
    step_bias: Tensor  # [heads]
    norm: Norm

    @property
    def widths(self) -> list[int]:
        """Of a row's parts: those that are convolved, the gates, the strengths and the steps."""
        return [self.filter.shape[1], self.heads * self.value_dim, self.heads, self.heads]

    @property
    def slot_widths(self) -> list[int]:
        return [self.filter[1:].numel(), self.heads * self.key_dim * self.value_dim]


class Program(Protocol):
    """Each method but `run` records an operation. An `add` may be the `out`."""

    def linear(self, x: Tensor, weight: Any, out: Tensor, add: Tensor | None = None) -> None:
        """out = weight(x) + add, for a weight from Kernels.pack."""

    def attention(self, qkv: Tensor, attention: Attention, out: Tensor | None) -> None:
        """Writes the rows' keys and values to their pages, and attends. Spoils qkv."""

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None: ...

    def scale(self, x: Tensor, scale: Scale, out: Tensor, add: Tensor | None = None) -> None: ...

    def fused_moe(self, x: Tensor, logits: Tensor, moe: FusedMoe, out: Tensor) -> None:
        """Adds to `out`."""

    def delta(
        self, x: Tensor, delta: GatedDeltaRule, batch: PagedBatch, states: Tensor, out: Tensor
    ) -> None:
        """Advances the states, [slots, sum(slot_widths)] in float32. Spoils x."""

    def call(self, step: Callable[[int], object]) -> None:
        """Python's turn, with the number of rows."""

    def run(self, rows: int, lora_spans: LoraSpans = ()) -> None: ...


class Kernels(Protocol):
    """One thread at a time may use a Kernels and its programs."""

    name: str
    threads: int
    device: torch.device
    dtype: torch.dtype  # Of buffers and KV.

    def buffer(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Contiguous zeros."""

    def upload(self, tensor: Tensor) -> Tensor:
        """On the device, without waiting for it. It may be the same tensor."""

    def integers(self, values: ArrayLike) -> Tensor:
        """The same, in int64."""

    def pack(self, projection: Projection) -> PackedLinear:
        """Copies a projection into the form that this implementation computes from."""

    def pack_experts(self, experts: Sequence[tuple[Projection, Projection]]) -> Any:
        """The same, for each expert's way up and way down."""

    def load_lora(self, adapter: LoraWeights) -> object:
        """Fits an adapter to all that has been packed. Safe to call from any thread."""

    def program(self) -> Program: ...

    def progress(self) -> int:
        """Grows as operations end. Safe to call from any thread."""
