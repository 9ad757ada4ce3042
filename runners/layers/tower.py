"""The parts of an encoder: transformer blocks, and a pass through them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from triptych.runners.backends import interface as backend
from triptych.runners.backends.interface import Activation, Heads, Kernels, Norm, PackedLinear
from triptych.runners.backends.paged_kv import PagedBatch, Segment, padded_dim
from triptych.runners.interface.request import BLOCK_TOKENS, blocks_for
from triptych.runners.layers.weight_loader import WeightLoader, activation_named

KEPT_VALUES = 1 << 24  # A buffer with more values is freed after its pass.


@dataclass(frozen=True)
class EncoderBlock:
    """The weights of one transformer block of an encoder."""

    qkv: PackedLinear
    out: PackedLinear
    up: PackedLinear
    down: PackedLinear
    heads: Heads
    factors: Sequence[float] = (1.0, 1.0)  # These scale the outputs of attention and the MLP.
    post_norms: Sequence[Norm] = ()  # The two norms, if they follow the residual sums.
    windowed: bool = False


@dataclass(frozen=True)
class BlockConfig:
    """The sizes that all of an encoder's blocks share."""

    hidden: int
    intermediate: int
    heads: int
    epsilon: float
    activation: Activation

    @classmethod
    def read(cls, config: dict[str, Any]) -> "BlockConfig":
        """Reads a config with the keys that BERT, CLIP and SigLIP use."""
        sizes = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        return cls(*sizes, config["layer_norm_eps"], activation_named(config["hidden_act"]))


@dataclass(frozen=True)
class BlockNames:
    """What a checkpoint calls a block's modules. Names parted by spaces are fused into one."""

    qkv: str = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
    out: str = "self_attn.out_proj"
    up: str = "mlp.fc1"
    down: str = "mlp.fc2"
    norms: tuple[str, str] = ("layer_norm1", "layer_norm2")
    post_norm: bool = False

    def load(self, weights: WeightLoader, config: BlockConfig) -> EncoderBlock:
        hidden, inner, qkv_names = config.hidden, config.intermediate, self.qkv.split()
        heads = Heads(config.heads, config.heads, hidden // config.heads)
        qkv_shape = 3 * heads.queries * heads.dim // len(qkv_names), hidden
        norms = [weights.norm(name, hidden, config.epsilon) for name in self.norms]
        first, second = (None, None) if self.post_norm else norms
        qkv = weights.linear(dict.fromkeys(qkv_names, qkv_shape), first)
        out = weights.linear({self.out: (hidden, hidden)})
        up_shapes = dict.fromkeys(self.up.split(), (inner, hidden))
        up = weights.linear(up_shapes, second, config.activation)
        down = weights.linear({self.down: (hidden, inner)})
        return EncoderBlock(qkv, out, up, down, heads, post_norms=norms if self.post_norm else ())


def varlen_segments(lengths: Sequence[int]) -> list[Segment]:
    """Returns a segment for each run of rows, which attends to all of itself and no others."""
    edges = itertools.pairwise(itertools.accumulate(map(blocks_for, lengths), initial=0))
    return [Segment(0, n, range(*edge), range(n)) for n, edge in zip(lengths, edges, strict=True)]


class EncoderPass:
    """Runs a tower's operations eagerly. Shapes change with the units, so nothing is replayed."""

    def __init__(self, kernels: Kernels, adapter: object, kept: dict[str, Tensor]) -> None:
        """`kept` holds buffers from one pass to the next."""
        self.kernels, self._adapter, self._kept = kernels, adapter, kept

    def linear(self, x: Tensor, weight: PackedLinear, add: Tensor | None = None) -> Tensor:
        x = x.to(self.kernels.dtype).contiguous()
        program, out = self.kernels.program(), self.kernels.buffer(len(x), weight.outputs)
        program.linear(x, weight, out, None if add is None else add.to(out).contiguous())
        program.run(len(x), self._lora_spans(len(x)))
        return out

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        program, out = self.kernels.program(), self.kernels.buffer(*x.shape)
        program.normalize(x.to(out).contiguous(), norm, out)
        program.run(len(x))
        return out

    def blocks(
        self,
        hidden: Tensor,
        blocks: Sequence[EncoderBlock],
        segments: Sequence[Segment],
        rotation: Tensor | None = None,
        windows: Sequence[Segment] = (),
    ) -> Tensor:
        """Runs the blocks on `hidden` in place. All of them reuse the same KV pages."""
        if not blocks:
            return hidden
        rows, heads, program = len(hidden), blocks[0].heads, self.kernels.program()
        count = max(segment.table[-1] + 1 for segment in (*segments, *windows))
        shape = heads.kv, count, 2, BLOCK_TOKENS * padded_dim(heads.dim)
        pages = self._buffer("pages", *shape, dtype=self.kernels.kv_dtype)
        attentions = [
            backend.Attention(heads, _batch(rows, own), pages.transpose(0, 1), rotation)
            for own in (segments, windows)
        ]
        qkv = self._buffer("qkv", rows, attentions[0].width)
        attended = self._buffer("attended", rows, heads.queries * heads.dim)
        inner = self._buffer("inner", rows, blocks[0].up.outputs)

        def add_residual(x: Tensor, weight: PackedLinear, block: EncoderBlock, half: int) -> None:
            if block.factors[half] == 1:
                program.linear(x, weight, hidden, add=hidden)
                program.discard(x)
            else:
                program.linear(x, weight, update := self._buffer("update", *hidden.shape))
                program.scale(update, backend.Scale(block.factors[half]), hidden, add=hidden)
            if block.post_norms:
                program.normalize(hidden, block.post_norms[half], hidden)

        for block in blocks:
            program.linear(hidden, block.qkv, qkv)
            program.attention(qkv, attentions[block.windowed], attended)
            add_residual(attended, block.out, block, 0)
            program.linear(hidden, block.up, inner)
            add_residual(inner, block.down, block, 1)
        program.run(rows, self._lora_spans(rows))
        return hidden

    def _lora_spans(self, rows: int) -> backend.LoraSpans:
        return [(slice(0, rows), self._adapter)] if self._adapter else ()

    def _buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        size = math.prod(shape)
        if name not in self._kept or len(self._kept[name]) < size:
            self._kept[name] = self.kernels.buffer(size, dtype=dtype)
        return self._kept[name][:size].view(shape)

    def close(self) -> None:
        for name in [name for name, buffer in self._kept.items() if len(buffer) > KEPT_VALUES]:
            del self._kept[name]


def _batch(rows: int, segments: Sequence[Segment]) -> PagedBatch:
    batch = PagedBatch(rows, sum(len(segment.table) for segment in segments))
    batch.fill(segments)
    return batch


class PixelNormalizer:
    """Turns bytes into the values that a tower was trained on."""

    def __init__(self, options: dict[str, Any], device: torch.device) -> None:
        self._scale: float = options["rescale_factor"]
        self._mean = torch.tensor(options["image_mean"], device=device)
        self._deviation = torch.tensor(options["image_std"], device=device)

    def normalize(self, pixels: Tensor) -> Tensor:
        return (pixels * self._scale).sub_(self._mean).div_(self._deviation)

    def patches(self, tiles: Tensor, patch: int) -> Tensor:
        """Turns [tiles, height, width, 3] into a row for each patch, in a convolution's order."""
        side = tiles.shape[1] // patch
        pixels = self.normalize(tiles[:, : side * patch, : side * patch])
        grid = pixels.view(len(tiles), side, patch, side, patch, 3)
        return grid.permute(0, 1, 3, 5, 2, 4).reshape(-1, 3 * patch * patch)


class Encoder(Protocol):
    """A family's tower with its projector."""

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        """Encodes each unit of bytes into an embedding of [rows, width]."""
