"""Each operation on small seeded inputs, to hold one back end's results to another's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from triptych.runners.backends import interface
from triptych.runners.backends.interface import Activation, Heads, Norm, Program, Projection
from triptych.runners.backends.paged_batch import PagedBatch, Segment
from triptych.runners.backends.paged_kv import split_pages
from triptych.runners.interface.request import BLOCK_TOKENS, AttentionWindow, blocks_for
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight

# A weight's format, and its inputs to a group. A negative size also shuffles the inputs' groups.
Packing = tuple[QuantFormat, int] | None

# Each sequence's first position and its end: drafts in a long context, a prompt of one token, a
# prompt's first chunk, and a later chunk.
ATTENTION_SPANS = ((290, 292), (0, 1), (0, 5), (21, 39))


class SampleOperations:
    """Each method runs an operation, and returns its results as rows.

    `capture` gets each program that also takes a step of decoding, with a number of rows to pad to.
    """

    def __init__(
        self, kernels: interface.Kernels, capture: Callable[[Program, int], object] | None = None
    ) -> None:
        self._kernels = kernels
        self._capture = capture or (lambda program, rows: None)
        self._generator = torch.Generator().manual_seed(0)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def _buffer(self, *shape: int) -> Tensor:
        return self._kernels.buffer(*shape).copy_(self._normal(*shape))

    def _norm(self, width: int, shifted: bool = False) -> Norm:
        gain, shift = (self._uniform(2, width) + 0.5).to(self._kernels.device)
        return Norm(gain.clone(), 1e-5, shift.clone() if shifted else None)

    def weight(
        self, outputs: int, inputs: int, packing: Packing = None
    ) -> Tensor | QuantizedWeight:
        if packing is None:
            return self._normal(outputs, inputs).mul_(inputs**-0.5)
        kind, size = packing
        most = {QuantFormat.INT4: 16, QuantFormat.INT8: 256, QuantFormat.FP8: 127}[kind]
        places = self._uniform(inputs).argsort() if size < 0 else torch.arange(inputs)
        groups = places // abs(size)
        count = -(-inputs // abs(size))
        values = (self._uniform(outputs, inputs) * most).byte()
        zeros = (self._uniform(outputs, count) * most).floor()
        if kind is QuantFormat.FP8:
            values = values | self._uniform(outputs, inputs).round().byte() << 7
            zeros = zeros * 0
        scales = self._uniform(outputs, count) * 2 / most * inputs**-0.5
        return QuantizedWeight.of(kind, values, scales, zeros, groups)

    def linear(
        self,
        rows: int,
        packing: Packing = None,
        activation: Activation = Activation.NONE,
        shifted: bool = False,
        shape: tuple[int, int] = (70, 83),
    ) -> Tensor:
        weight = self.weight(*shape, packing)
        norm = self._norm(shape[1], shifted)
        packed = self._kernels.pack(Projection(weight, self._normal(shape[0]), norm, activation))
        x = self._buffer(rows, shape[1])
        out = self._buffer(rows, packed.outputs)
        program = self._kernels.program()
        program.linear(x, packed, out, None if activation else out)
        program.run(rows)
        return out

    def adapters(self) -> Tensor:
        """Three adapters of different ranks and modules, beside rows with none, in two steps."""
        kernels = self._kernels
        shapes = {"wide": (48, 1100), "narrow": (140, 48)}
        buffers = [self._buffer(22, width) for width in (1100, 48, 140)]
        program = kernels.program()
        for (name, shape), x, out in zip(shapes.items(), buffers, buffers[1:], strict=False):
            parts = [interface.ModuleSlice(name, range(shape[0]), range(shape[1]))]
            program.linear(x, kernels.pack(Projection(self.weight(*shape), parts=parts)), out)
        self._capture(program, 4)

        def adapter(rank: int, *names: str) -> object:
            return kernels.load_lora({name: change(rank, *shapes[name]) for name in names})

        def change(rank: int, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
            return self._normal(rank, inputs) * inputs**-0.5, self._normal(outputs, rank) / rank

        a = adapter(20, *shapes)
        b = adapter(3, "narrow")
        c = adapter(17, "wide")
        results = []
        for step in ([a, b, None, c] + [a] * 18, [c, None, b], [None, a, a, b]):
            program.run(len(step), [(slice(i, i + 1), own) for i, own in enumerate(step) if own])
            results.append(buffers[2][: len(step)].clone())
        return torch.cat(results)

    def attention(
        self,
        heads: Heads,
        window: AttentionWindow | None = None,
        causal: bool = True,
        extras: bool = False,
    ) -> Tensor:
        """A ragged step in scattered blocks, and then two of decoding. The extras are a soft cap,
        sinks and a bidirectional unit."""
        kernels = self._kernels
        rows = sum(end - start for start, end in ATTENTION_SPANS)
        pages, tables = self._earlier_kv(heads, window)
        batch = PagedBatch(rows, len(pages))
        rotation = kernels.buffer(rows, heads.dim // 4 * 2)
        angles = self._normal(rows, heads.dim // 4)
        rotation.copy_(torch.cat([angles.cos(), angles.sin()], 1))
        op = interface.Attention(heads, batch, pages)
        if causal:
            query, key, value = (self._norm(heads.dim) for _ in range(3))
            op = replace(op, rotation=rotation, query_norm=query, key_norm=key)
            op = replace(op, value_norm=value if window else None)
        if extras:
            op = replace(op, softcap=1.5, sinks=self._normal(heads.queries).to(kernels.device))
        qkv = kernels.buffer(rows, op.width)
        out = kernels.buffer(rows, heads.queries * heads.dim)
        program = kernels.program()
        results = []
        program.attention(qkv, op, out)
        self._capture(program, 5)
        seen = [None] * 4 if causal else [range(292), range(0), range(5), range(3, 39)]
        ends = [end for _, end in ATTENTION_SPANS]
        for spans in (ATTENTION_SPANS, [(n, n + 1) for n in ends], [(ends[0] + 1, ends[0] + 2)]):
            rows = batch.fill(map(Segment, *zip(*spans, strict=True), tables, seen))
            if window:
                batch.skipped[:rows] = window.first_visible(batch.positions[:rows])
            if extras and spans is ATTENTION_SPANS:
                batch.visible[rows - 9 : rows - 3] = batch.visible[rows - 4]
            qkv.copy_(self._normal(*qkv.shape))
            program.run(rows)
            results.append(out[:rows].clone())
        return torch.cat(results)

    def _earlier_kv(
        self, heads: Heads, window: AttentionWindow | None
    ) -> tuple[Tensor, Sequence[list[int]]]:
        """Returns pages and tables. All that no row may read is NaN, as a freed block may be."""
        counts = [blocks_for(end + 2) for _, end in ATTENTION_SPANS]
        pages = interface.allocate_kv(self._kernels, sum(counts), 1, heads.kv, heads.dim)[:, 0]
        tables = torch.split(self._uniform(len(pages)).argsort(), counts)
        host = torch.full(pages.shape, torch.nan)
        for (start, _), table in zip(ATTENTION_SPANS, tables, strict=True):
            first = window.first_visible(start) // BLOCK_TOKENS * BLOCK_TOKENS if window else 0
            keys = torch.arange(first, start)
            for half in split_pages(host, heads.dim):
                earlier = self._normal(len(keys), heads.kv, heads.dim)
                half[table[keys // BLOCK_TOKENS], :, keys % BLOCK_TOKENS] = earlier
        return pages.copy_(host), [table.tolist() for table in tables]

    def fused_moe(
        self,
        packing: Packing = None,
        activation: Activation = Activation.SWIGLU,
        sizes: tuple[int, int] = (48, 20),
    ) -> Tensor:
        """Many rows, and then two. One of the five experts gets every row, and one none."""
        kernels = self._kernels
        hidden, inner = sizes
        rows = 70
        experts = [
            (
                Projection(self.weight(2 * inner, hidden, packing), activation=activation),
                Projection(self.weight(hidden, inner, packing)),
            )
            for _ in range(5)
        ]
        scores = self._uniform(rows, 5).argsort()  # No rounding makes two of them equal.
        scores[:, 1] = -1
        scores[:, 3] = 5
        x = self._buffer(rows, hidden)
        out = kernels.buffer(rows, hidden)
        scales = None if activation is Activation.SWIGLU else self._uniform(5).to(kernels.device)
        moe = interface.FusedMoe(kernels.pack_experts(experts), 2, True, scales)
        program = kernels.program()
        program.fused_moe(x, kernels.buffer(rows, 5).copy_(scores / 4), moe, out)
        self._capture(program, 2)
        out.zero_()
        program.run(rows)
        program.run(2)
        return out

    def delta(self, shape: tuple[int, int, int, int] = (1, 2, 12, 20), rows: int = 6) -> Tensor:
        """A sequence of one row beside one of so many, and then a step of decoding, which shows
        the states that those left. `shape` is GatedDeltaRule's first four fields."""
        kernels = self._kernels
        key_heads, heads, key_dim, value_dim = shape
        taps = self._normal(4, 2 * key_heads * key_dim + heads * value_dim)
        tensors = taps, -self._uniform(heads) / 8, self._normal(heads)
        filter_, rates, bias = (x.to(kernels.device) for x in tensors)
        op = interface.GatedDeltaRule(*shape, filter_, rates, bias, self._norm(value_dim))
        states = kernels.buffer(3, sum(op.slot_widths), dtype=torch.float32)
        states.copy_(self._normal(*states.shape))
        x = kernels.buffer(1 + rows, sum(op.widths))
        out = kernels.buffer(1 + rows, op.widths[1])
        batch = PagedBatch(1 + rows, 2 * blocks_for(rows))
        program = kernels.program()
        results = []
        program.delta(x, op, batch, states, out)
        self._capture(program, 3)
        for count in (rows, 1):
            batch.fill([Segment(9, 10, [0]), Segment(0, count, [0] * blocks_for(count))])
            batch.slots[:] = [2] + [0] * rows
            x.copy_(self._normal(*x.shape))
            program.run(1 + count)
            results.append(out[: 1 + count].clone())
        return torch.cat(results)
