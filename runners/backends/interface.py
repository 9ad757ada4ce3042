"""The kernel interface: the operations that every back end implements.

A model records its operations into a Program once, on buffers that it keeps. Each run then works
on the first `rows` rows of those buffers, which come from `Kernels.buffer`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.backends.paged_kv import KvLayout
from triptych.runners.loading.quantized_weight import QuantizedWeight


class Activation(IntEnum):
    NONE = 0
    GELU_TANH = 1
    SWIGLU = 2
    GELU = 3
    QUICK_GELU = 4
    GEGLU_TANH = 5
    GEGLU = 6

    @property
    def is_gated(self) -> bool:
        """Whether the weight's first half of rows gates its second half."""
        return self in (Activation.SWIGLU, Activation.GEGLU_TANH, Activation.GEGLU)


# The activations of gated MLPs, by the names that configs give their gates.
GATED_ACTIVATIONS = {
    "silu": Activation.SWIGLU,
    "gelu_pytorch_tanh": Activation.GEGLU_TANH,
    "gelu": Activation.GEGLU,
}


@dataclass(frozen=True)
class Norm:
    """A layer norm if it has a shift, and an RMS norm if not."""

    gain: Tensor
    epsilon: float
    shift: Tensor | None = None

    @classmethod
    def without_gain(cls, width: int, epsilon: float, device: torch.device) -> "Norm":
        return cls(torch.ones(width, device=device), epsilon)


class ModuleSlice(NamedTuple):
    """Where some of a projection's rows came from, so that an adapter can follow them."""

    module: str
    rows: Sequence[int]
    columns: range


@dataclass(frozen=True)
class Projection:
    """A linear layer before packing. It computes activation(norm(x) @ weight.T + bias)."""

    weight: Tensor | QuantizedWeight  # [outputs, inputs], in the checkpoint's own type
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation = Activation.NONE
    least_bits: int = 4  # Under int4 and int8 it keeps so many; with over 8, it keeps 16 or more.
    parts: Sequence[ModuleSlice] = ()


class PackedLinear(Protocol):
    """A Projection in a back end's own layout, from Kernels.pack."""

    @property
    def outputs(self) -> int: ...


# An adapter, by module: the `down` and `up` matrices whose product is added to its weight.
LoraWeights = Mapping[str, tuple[Tensor, Tensor]]
# Rows of a run, and their adapter from `Kernels.load_lora`.
LoraSpans = Sequence[tuple[slice, Any]]


def fuse_lora(parts: Sequence[ModuleSlice], adapter: LoraWeights) -> tuple[Tensor, Tensor] | None:
    """Returns one `down` and `up` for a projection that was joined from several modules."""
    if not any(part.module in adapter for part in parts):
        return None
    downs = []
    ups = []
    for module, rows, columns in parts:
        down, up = adapter.get(module, (torch.zeros(0, columns.stop), None))
        downs.append(down[:, columns.start : columns.stop])
        ups.append(torch.zeros(len(rows), 0) if up is None else up[list(rows)])
    return torch.cat(downs), torch.block_diag(*ups)  # type: ignore[no-untyped-call]


def fused_lora_size(parts: Sequence[ModuleSlice], ranks: Mapping[str, int]) -> int:
    """The number of values that `fuse_lora` returns, given each adapted module's rank."""
    rank = sum(ranks.get(part.module, 0) for part in parts)
    return rank and rank * (len(parts[0].columns) + sum(len(part.rows) for part in parts))


@dataclass(frozen=True)
class Heads:
    """An attention layer's numbers of query and KV heads, and the size of a head."""

    queries: int
    kv: int
    dim: int


@dataclass(frozen=True)
class Attention:
    """An attention operation on paged KV.

    Cross-attention takes two: one has no query heads and only stores, and the other does not store.
    """

    heads: Heads
    batch: PagedBatch
    pages: Tensor  # [blocks, kv_heads, *page_shape], one layer of `allocate_kv`'s cache
    rotation: Tensor | None = None  # [rows, rotary_dim]: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    stores: bool = True
    value_norm: Norm | None = None  # Only beside a key norm. All three have the same epsilon.
    softcap: float = 0.0  # If not 0, a score becomes softcap * tanh(score / softcap).
    sinks: Tensor | None = None  # [heads], float32: the score of one more key, whose value is 0.

    @property
    def width(self) -> int:
        return (self.heads.queries + 2 * self.heads.kv * self.stores) * self.heads.dim


@dataclass(frozen=True)
class Scale:
    """An operation that computes x * factor * gate, or x * factor * sigmoid(gate)."""

    factor: float = 1.0
    gate: Tensor | None = None  # [rows, 1], or as wide as x
    sigmoid: bool = False
    softcap: float = 0.0  # If not 0, y = x * factor first becomes softcap * tanh(y / softcap).


@dataclass(frozen=True)
class FusedMoe:
    """A mixture-of-experts operation."""

    experts: Any  # From Kernels.pack_experts.
    top_k: int  # The number of experts for each row.
    renormalize: bool
    scales: Tensor | None = None  # [experts], float32: a factor for each expert's results.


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
        """The widths of a row's parts: convolved inputs, gates, write strengths and time steps."""
        return [self.filter.shape[1], self.heads * self.value_dim, self.heads, self.heads]

    @property
    def slot_widths(self) -> list[int]:
        """The widths of a slot's parts: the convolution's past inputs, and the recurrent state."""
        return [self.filter[1:].numel(), self.heads * self.key_dim * self.value_dim]


@dataclass(frozen=True)
class AllReduce:
    """A step for `Program.call` that sums a buffer's rows over the ranks, in place.

    On a GPU it only queues work. So a CUDA graph may hold it, unlike any other call.
    """

    reduce: Callable[[Tensor], object]
    buffer: Tensor

    def __call__(self, rows: int) -> None:
        self.reduce(self.buffer[:rows])


class Program(Protocol):
    """A list of operations, which each method but `run` adds to. An `add` may be the `out`."""

    def linear(self, x: Tensor, weight: Any, out: Tensor, add: Tensor | None = None) -> None:
        """out = weight(x) + add, for a weight from Kernels.pack, or a SplitLinear."""

    def concat(self, parts: Sequence[Tensor], out: Tensor) -> None:
        """Writes the parts' columns side by side."""

    def discard(self, buffer: Tensor) -> None:
        """Says that nothing else reads what the last operation read from this buffer."""

    def attention(self, qkv: Tensor, attention: Attention, out: Tensor | None) -> None:
        """Writes the rows' keys and values to their pages, and attends. Overwrites qkv."""

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None: ...

    def scale(self, x: Tensor, scale: Scale, out: Tensor, add: Tensor | None = None) -> None: ...

    def fused_moe(self, x: Tensor, logits: Tensor, moe: FusedMoe, out: Tensor) -> None:
        """Adds the weighted results of each row's top experts to `out`."""

    def delta(
        self, x: Tensor, delta: GatedDeltaRule, batch: PagedBatch, states: Tensor, out: Tensor
    ) -> None:
        """Advances the states, [slots, sum(slot_widths)] in float32. Overwrites x."""

    def call(self, step: Callable[[int], object]) -> None:
        """Records a call back into Python, which gets the number of rows."""

    def run(self, rows: int, lora_spans: LoraSpans = ()) -> None: ...


class Kernels(Protocol):
    """A back end, which packs weights and makes programs. One thread at a time may use them."""

    name: str
    threads: int
    kv_dtype: torch.dtype
    # These defaults, and that of `upload`, are a CPU's.
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32  # The type of buffers.
    kv_layout: KvLayout = KvLayout.TRANSPOSED_KEYS
    reads_picked_batches: bool = True  # Whether attention can take a PickedBatch.

    def buffer(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns contiguous zeros on the device."""

    def upload(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the device, without waiting. It may return the same tensor."""
        return tensor

    def integers(self, values: ArrayLike) -> Tensor:
        """Uploads values as int64, without waiting."""
        return self.upload(torch.from_numpy(np.array(values, np.int64)))

    def loading(self) -> AbstractContextManager[object]:
        """Returns the context in which a model's weights are read and packed."""
        return nullcontext()

    def pack(self, projection: Projection) -> PackedLinear:
        """Copies a projection into the form that this implementation computes from."""

    def pack_experts(self, experts: Sequence[tuple[Projection, Projection]]) -> Any:
        """Packs each expert's up and down projections, for FusedMoe.experts."""

    def lora_bytes(self, ranks: Mapping[str, int]) -> int:
        """The memory that `load_lora` would keep for an adapter with these ranks, by module."""

    def load_lora(self, adapter: LoraWeights) -> object:
        """Fits an adapter to all that has been packed. Safe to call from any thread."""

    def program(self) -> Program: ...

    def progress(self) -> int:
        """Returns a count that grows as operations end. Safe to call from any thread."""


def allocate_kv(kernels: Kernels, blocks: int, layers: int, kv_heads: int, dim: int) -> Tensor:
    """Returns an empty KV cache of [blocks, layers, kv_heads, *page_shape], in a back end's type
    and layout. A block's layers lie together, so only blocks in use take memory."""
    page_shape = kernels.kv_layout.page_shape(dim)
    return kernels.buffer(blocks, layers, kv_heads, *page_shape, dtype=kernels.kv_dtype)
