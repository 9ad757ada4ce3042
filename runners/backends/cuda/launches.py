"""Launches the Triton kernels on tensors, with their grids and block sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from triptych.runners.backends.cuda import triton_kernels as kernels
from triptych.runners.backends.cuda.device_batch import DeviceBatch
from triptych.runners.backends.interface import Attention, GatedDeltaRule, Heads, Norm
from triptych.runners.backends.paged_kv import padded_dim
from triptych.runners.loading.quantized_weight import QuantizedWeight, widen

PREFILL_QUERIES = 64
# Decoding splits each sequence's keys, until there are about this many programs.
TARGET_PROGRAMS, MAX_KV_SPLITS = 256, 16


def _block(size: int) -> int:
    """Rounds up to a block size. Triton's matrix product takes none under 16."""
    return max(16, int(triton.next_power_of_2(size)))


def normalize(x: Tensor, norm: Norm, out: Tensor) -> Tensor:
    width, block = x.shape[1], _block(x.shape[1])
    warps = min(16, max(1, block // 256))
    kernels.normalize[(len(x),)](
        x, norm.gain, norm.shift, out, norm.epsilon, width, block, num_warps=warps
    )
    return out


def swiglu(x: Tensor, out: Tensor) -> Tensor:
    kernels.swiglu[len(x), triton.cdiv(out.shape[1], 1024)](x, out, out.shape[1], 1024)
    return out


def tile_rows(heads: Heads) -> int:
    return max(1, PREFILL_QUERIES // max(1, heads.queries // heads.kv))


def attention(qkv: Tensor, op: Attention, batch: DeviceBatch, out: Tensor | None) -> None:
    heads, rows, pages, rotation = op.heads, len(qkv), op.pages, op.rotation
    stored, strides = heads.kv * op.stores, pages.stride()[:2]
    norms, log2_e = (op.query_norm, op.key_norm, op.value_norm), math.log2(math.e)
    sizes = {"DIM": heads.dim, "PADDED": padded_dim(heads.dim), "BLOCK": _block(heads.dim)}
    if stored or op.query_norm or rotation is not None:
        kernels.rope_and_cache_kv[rows, heads.queries + stored](
            qkv, pages, batch.positions, batch.table_starts, batch.tables, rotation,
            *(norm and norm.gain for norm in norms),
            next((norm.epsilon for norm in norms if norm), 1.0), *strides,
            HEADS=heads.queries, STORED=stored, ROTARY=0 if rotation is None else rotation.shape[1],
            num_warps=1, **sizes,
        )  # fmt: skip
    if out is None:
        return
    group, splits = heads.queries // heads.kv, 1
    if batch.decode_only:  # Three split counts keep the compiled kernels few.
        splits = next((n for n in (1, 4) if rows * heads.kv * n >= TARGET_PROGRAMS), MAX_KV_SPLITS)
    partial_shape = rows * (splits > 1), heads.queries, splits, heads.dim + 1
    partials = qkv.new_empty(partial_shape, dtype=torch.float32)
    kernels.paged_attention[batch.tile_count, heads.kv, splits](
        qkv, out, partials if splits > 1 else None, pages, batch.tiles, batch.table_starts,
        batch.visible, batch.skipped, batch.tables, op.sinks, log2_e / math.sqrt(heads.dim),
        *strides, WIDTH=op.width, HEADS=heads.queries, GROUP=group, SPLITS=splits,
        SOFTCAP=op.softcap * log2_e,
        QUERIES=_block(group * (1 if batch.decode_only else batch.tile_rows)),
        KEYS=64 if heads.dim * qkv.itemsize <= 256 else 32, num_stages=2, **sizes,
    )  # fmt: skip
    if splits > 1:
        kernels.merge_attention_splits[(rows * heads.queries,)](
            partials, out, heads.dim, splits, sizes["BLOCK"], num_warps=1
        )


@dataclass(frozen=True)
class StackedWeights:
    """Weights of one shape for `grouped_matmul`: one, or one for each expert."""

    inputs: int
    quant_format: int  # A QuantFormat, or 0 for plain weights.
    weights: Tensor  # [count, outputs, inputs or their codes]
    scales: Tensor | None = None  # [count, groups, outputs]
    zeros: Tensor | None = None
    groups: Tensor | None = None

    @classmethod
    def of(
        cls, weights: Sequence[Tensor | QuantizedWeight], device: torch.device, dtype: torch.dtype
    ) -> "StackedWeights":
        inputs = weights[0].shape[1]
        quantized = [w for w in weights if isinstance(w, QuantizedWeight)]
        if len(quantized) < len(weights) or len({w.kind for w in quantized}) > 1:
            return cls(inputs, 0, torch.stack(widen(weights)).to(device, dtype).contiguous())
        # With activation order, the shards of two experts may use different numbers of groups.
        scales = pad_sequence([w.scales.T for w in quantized], True).to(device).contiguous()
        zeros = pad_sequence([w.zeros.T for w in quantized], True).to(device).contiguous()
        codes = torch.stack([w.codes for w in quantized]).to(device)
        groups = torch.stack([w.groups for w in quantized]).to(device)
        return cls(inputs, int(quantized[0].kind), codes, scales, zeros, groups)


def grouped_matmul(x: Tensor, stack: StackedWeights, edges: Tensor | None = None) -> Tensor:
    """Returns x @ weight.T. With `edges`, expert e takes rows edges[e] up to edges[e + 1]."""
    (count, outputs, _), rows = stack.weights.shape, len(x)
    out, tile = x.new_empty(rows, outputs), 16 if rows <= 16 * count else 64
    columns = 32 if tile == 16 else 64
    grid = triton.cdiv(rows, tile) if edges is None else count, triton.cdiv(outputs, columns)
    kernels.grouped_matmul[grid](
        x, stack.weights, stack.scales, stack.zeros, stack.groups, out, edges, rows,
        OUTPUTS=outputs, INPUTS=stack.inputs,
        GROUPS=0 if stack.scales is None else stack.scales.shape[1],
        FORMAT=stack.quant_format, ROWS=tile, COLUMNS=columns, STEP=64, num_stages=2,
    )  # fmt: skip
    return out


def gated_delta_rule(
    x: Tensor, op: GatedDeltaRule, batch: DeviceBatch, states: Tensor, out: Tensor
) -> None:
    (taps, channels), width = op.filter.shape, x.shape[1]
    kernels.causal_conv1d[batch.run_count, triton.cdiv(channels, 128)](
        x, states, batch.runs, batch.slots, op.filter, states.stride(0),
        width, channels, taps, 128, triton.next_power_of_2(taps),
    )  # fmt: skip
    kernels.gated_delta_rule[batch.run_count, op.heads](
        x, out, states, batch.runs, batch.slots, op.rates, op.step_bias, op.norm.gain,
        op.norm.epsilon, states.stride(0), width, op.slot_widths[0], op.key_heads, op.heads,
        op.key_dim, op.value_dim, _block(op.key_dim), _block(op.value_dim), num_warps=8,
    )  # fmt: skip
