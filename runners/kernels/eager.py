"""The same operations in plain torch. They serve where no native library was built."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.kernels.interface import Activation, Attention, Norm, Projection
from triptych.runners.kernels.library import TORCH
from triptych.runners.kernels.paged import split_pages
from triptych.runners.request import BLOCK_TOKENS


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.shift is None:
        return functional.rms_norm(x, norm.gain.shape, norm.gain, norm.epsilon)
    return functional.layer_norm(x, norm.gain.shape, norm.gain, norm.shift, norm.epsilon)


def _linear(x: Tensor, weight: Projection, out: Tensor, add: Tensor | None, rows: int) -> None:
    y = functional.linear(normalise(x[:rows], weight.norm), weight.weight, weight.bias)
    if weight.activation is Activation.GELU_TANH:
        y = functional.gelu(y, approximate="tanh")
    elif weight.activation is Activation.SWIGLU:
        gate, value = y.chunk(2, dim=1)
        y = functional.silu(gate) * value
    out[:rows] = y if add is None else y + add[:rows]


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, dim=-1), rotation[: len(x), None].chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _attention(qkv: Tensor, op: Attention, out: Tensor, rows: int) -> None:
    heads, batch = op.heads, op.batch
    split = qkv[:rows].view(rows, -1, heads.dim).tensor_split([heads.queries, -heads.kv], dim=1)
    q, k, v = normalise(split[0], op.query_norm), normalise(split[1], op.key_norm), split[2]
    if op.rotation is not None:
        q, k = _rotate(q, op.rotation), _rotate(k, op.rotation)
    keys, values = split_pages(op.pages, heads.dim)
    for span, entries in batch.sequences:
        positions = torch.from_numpy(batch.positions[span]).long()
        table = torch.from_numpy(batch.block_tables[entries]).long()
        blocks, slots = table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        keys[blocks, :, slots], values[blocks, :, slots] = k[span], v[span]
        context = int(positions[-1]) + 1
        seen = [x[table].transpose(0, 1).flatten(1, 2)[None, :, :context] for x in (keys, values)]
        attended = functional.scaled_dot_product_attention(
            q[span].transpose(0, 1)[None],
            seen[0],
            seen[1],
            attn_mask=torch.arange(context) <= positions[:, None] if op.causal else None,
            enable_gqa=True,
        )
        out[span] = attended[0].transpose(0, 1).flatten(1)


class EagerProgram:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._steps: list[Callable[[int], None]] = []

    def linear(self, x: Tensor, weight: Projection, out: Tensor, add: Tensor | None = None) -> None:
        self._steps.append(partial(_linear, x, weight, out, add))

    def attention(self, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        self._steps.append(partial(_attention, qkv, attention, out))

    def run(self, rows: int) -> None:
        torch.set_num_threads(self._threads)
        for step in self._steps:
            step(rows)


class EagerKernels:
    name = TORCH

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def pack(self, projection: Projection) -> Projection:
        bias = None if projection.bias is None else projection.bias.float()
        return replace(projection, weight=projection.weight.float(), bias=bias)

    def program(self) -> EagerProgram:
        return EagerProgram(self.threads)
