"""The parts of an encoder: transformer blocks, and a pass through them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from triptych.runners.backends import interface as backend
from triptych.runners.backends.interface import Activation, Heads, Kernels, Norm, PackedLinear
from triptych.runners.backends.paged_batch import PagedBatch, Segment
from triptych.runners.interface.request import blocks_for
from triptych.runners.layers.weight_loader import WeightLoader, activation_named

KEPT_VALUES = 1 << 24  # A buffer with more values is freed after its pass.
# Causal blocks take this many rows at a time. That keeps a device busy, and bounds their buffers.
CHUNK_ROWS = 2048
# For so few rows, such as a search query's, recording a program takes about as long as running it.
SHORT_ROWS = 64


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
    query_norm: Norm | None = None
    key_norm: Norm | None = None


# Records a block's attention, from a buffer of queries, keys and values to one of results.
RecordAttention = Callable[[backend.Program, EncoderBlock, Tensor, Tensor], None]


@dataclass(frozen=True)
class BlockConfig:
    """The sizes that all of an encoder's blocks share."""

    hidden: int
    intermediate: int
    heads: int
    epsilon: float
    activation: Activation
    kv_heads: int = 0  # With 0, as many as `heads`.
    head_dim: int = 0  # With 0, the heads share `hidden` out.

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
        hidden = config.hidden
        inner = config.intermediate
        qkv_names = self.qkv.split()
        dim = config.head_dim or hidden // config.heads
        heads = Heads(config.heads, config.kv_heads or config.heads, dim)
        counts = [heads.queries, heads.kv, heads.kv] if len(qkv_names) > 1 else [3 * heads.queries]
        qkv_shapes = {name: (n * dim, hidden) for name, n in zip(qkv_names, counts, strict=True)}
        norms = [weights.norm(name, hidden, config.epsilon) for name in self.norms]
        first, second = (None, None) if self.post_norm else norms
        up_shapes = dict.fromkeys(self.up.split(), (inner, hidden))
        return EncoderBlock(
            qkv=weights.linear(qkv_shapes, first),
            out=weights.linear({self.out: (hidden, heads.queries * dim)}),
            up=weights.linear(up_shapes, second, config.activation),
            down=weights.linear({self.down: (hidden, inner)}),
            heads=heads,
            post_norms=norms if self.post_norm else (),
        )


def varlen_segments(lengths: Sequence[int]) -> list[Segment]:
    """Returns a segment for each run of rows, which attends to all of itself and no others."""
    edges = itertools.pairwise(itertools.accumulate(map(blocks_for, lengths), initial=0))
    return [Segment(0, n, range(*edge), range(n)) for n, edge in zip(lengths, edges, strict=True)]


@dataclass(frozen=True)
class ShortProgram:
    """Some blocks, recorded once on buffers of their own for up to SHORT_ROWS rows."""

    program: backend.Program
    hidden: Tensor
    batch: PagedBatch


class EncoderPass:
    """Runs a tower's operations eagerly, since shapes change with the units."""

    def __init__(
        self,
        kernels: Kernels,
        adapter: object,
        kept: dict[str, Tensor],
        pause: Callable[[], None] | None = None,
        short_programs: dict[tuple[int, ...], ShortProgram] | None = None,
    ) -> None:
        """`kept` holds buffers from one pass to the next. `pause` is called after each half of a
        block, and may let another pass use the kernels meanwhile. With `short_programs`, a pass of
        few rows replays a program that is kept there."""
        self._short_programs = short_programs
        self._pause = pause
        self.kernels = kernels
        self._adapter = adapter
        self._kept = kept

    def linear(self, x: Tensor, weight: PackedLinear, add: Tensor | None = None) -> Tensor:
        x = x.to(self.kernels.dtype).contiguous()
        program = self.kernels.program()
        out = x.new_empty(len(x), weight.outputs)
        program.linear(x, weight, out, None if add is None else add.to(out).contiguous())
        program.run(len(x), self._lora_spans(len(x)))
        return out

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        x = x.to(self.kernels.dtype).contiguous()
        program = self.kernels.program()
        out = torch.empty_like(x)
        program.normalize(x, norm, out)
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
        rows = len(hidden)
        entries = sum(len(segment.table) for segment in segments)
        is_short = max(rows, entries) <= SHORT_ROWS and rotation is None and not windows
        if is_short and (short := self._short_program(blocks, hidden.shape[1])):
            short.hidden[:rows] = hidden
            short.program.run(short.batch.fill(segments), self._lora_spans(rows))
            return hidden.copy_(short.hidden[:rows])
        pages = self._pages(blocks[0].heads, [*segments, *windows])
        batches = [_batch(rows, own) for own in (segments, windows)]
        return self.blocks_with(hidden, blocks, _paged(batches, pages, rotation))

    def _short_program(self, blocks: Sequence[EncoderBlock], width: int) -> ShortProgram | None:
        if self._short_programs is None:
            return None
        key = tuple(id(block.qkv) for block in blocks)  # The program keeps these alive.
        if key not in self._short_programs:
            own = EncoderPass(self.kernels, None, {})
            hidden = self.kernels.buffer(SHORT_ROWS, width)
            batch = PagedBatch(SHORT_ROWS, SHORT_ROWS)
            pages = own._pages(blocks[0].heads, varlen_segments([1] * SHORT_ROWS))
            program = own._record(hidden, blocks, _paged([batch, batch], pages, None))
            self._short_programs[key] = ShortProgram(program, hidden, batch)
        return self._short_programs[key]

    def causal_blocks(
        self,
        hidden: Tensor,
        blocks: Sequence[EncoderBlock],
        lengths: Sequence[int],
        rotation: Tensor,
    ) -> None:
        """Runs a decoder's blocks in place, on sequences of these lengths.

        A block finishes every chunk of rows before the next block starts. So however long a
        sequence is, only one layer's KV is held, and one chunk's activations.
        """
        segments = varlen_segments(lengths)
        pages = self._pages(blocks[0].heads, segments)
        chunks = [
            (hidden[rows], _paged([_batch(rows.stop - rows.start, own)], pages, rotation[rows]))
            for rows, own in _causal_chunks(segments, len(hidden))
        ]
        for group in [blocks] if len(chunks) == 1 else [[block] for block in blocks]:
            for part, attention in chunks:
                self.blocks_with(part, group, attention)

    def blocks_with(
        self, hidden: Tensor, blocks: Sequence[EncoderBlock], attention: RecordAttention
    ) -> Tensor:
        """Runs the blocks on `hidden` in place, with the caller's own attention."""
        self._record(hidden, blocks, attention).run(len(hidden), self._lora_spans(len(hidden)))
        return hidden

    def _record(
        self, hidden: Tensor, blocks: Sequence[EncoderBlock], attention: RecordAttention
    ) -> backend.Program:
        rows = len(hidden)
        heads = blocks[0].heads
        pause = self._pause
        program = self.kernels.program()
        qkv = self._buffer("qkv", rows, blocks[0].qkv.outputs)
        attended = self._buffer("attended", rows, heads.queries * heads.dim)
        inner = self._buffer("inner", rows, blocks[0].up.outputs)

        def add_residual(x: Tensor, weight: PackedLinear, block: EncoderBlock, half: int) -> None:
            if block.factors[half] == 1:
                program.linear(x, weight, hidden, add=hidden)
                program.discard(x)
            else:
                update = self._buffer("update", *hidden.shape)
                program.linear(x, weight, update)
                program.scale(update, backend.Scale(block.factors[half]), hidden, add=hidden)
            if block.post_norms:
                program.normalize(hidden, block.post_norms[half], hidden)
            if pause:
                program.call(lambda _: pause())

        for block in blocks:
            program.linear(hidden, block.qkv, qkv)
            attention(program, block, qkv, attended)
            add_residual(attended, block.out, block, 0)
            program.linear(hidden, block.up, inner)
            add_residual(inner, block.down, block, 1)
        return program

    def _pages(self, heads: Heads, segments: Sequence[Segment]) -> Tensor:
        count = max(segment.table[-1] + 1 for segment in segments)
        shape = heads.kv, count, *self.kernels.kv_layout.page_shape(heads.dim)
        return self._buffer("pages", *shape, dtype=self.kernels.kv_dtype).transpose(0, 1)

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


def _paged(
    batches: Sequence[PagedBatch], pages: Tensor, rotation: Tensor | None
) -> RecordAttention:
    """The kernels' own attention. A windowed block takes the second batch."""

    def record(program: backend.Program, block: EncoderBlock, qkv: Tensor, out: Tensor) -> None:
        batch = batches[block.windowed]
        op = backend.Attention(
            block.heads, batch, pages, rotation, block.query_norm, block.key_norm
        )
        program.attention(qkv, op, out)

    return record


def _causal_chunks(whole: Sequence[Segment], rows: int) -> Iterator[tuple[slice, list[Segment]]]:
    """Yields each chunk's rows, with a causal segment for each sequence's part of them."""
    starts = list(itertools.accumulate((segment.end for segment in whole), initial=0))
    for first in range(0, rows, CHUNK_ROWS):
        last = min(first + CHUNK_ROWS, rows)
        parts = (
            Segment(max(0, first - start), min(segment.end, last - start), segment.table)
            for start, segment in zip(starts, whole, strict=False)
        )
        yield slice(first, last), [part for part in parts if part.start < part.end]


class Encoder(Protocol):
    """A family's tower with its projector."""

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        """Encodes each unit of bytes into an embedding of [rows, width]."""
