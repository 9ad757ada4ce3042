"""Each operation on seeded inputs, for any implementation of Kernels. Results are on the host."""

from dataclasses import replace

import torch

from triptych.runners.backends.interface import (
    Activation,
    Attention,
    FusedMoe,
    GatedDeltaRule,
    Heads,
    Norm,
    Projection,
    Scale,
)
from triptych.runners.backends.paged_kv import PagedBatch, PagedKv, Segment
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight


def _random(kernels, *shape):
    return kernels.buffer(*shape).copy_(torch.randn(shape))


def _norm(kernels, width, shifted=False):
    gain, shift = (torch.rand(2, width) + 0.5).to(kernels.device)
    return Norm(gain.clone(), 1e-5, shift.clone() if shifted else None)


def random_weight(outputs, inputs, quant_format=None):
    if quant_format is None:
        return torch.randn(outputs, inputs) / inputs**0.5
    most = {QuantFormat.INT4: 16, QuantFormat.INT8: 256, QuantFormat.FP8: 127}[quant_format]
    values = torch.randint(most, (outputs, inputs), dtype=torch.uint8)
    zeros = torch.randint(most, (outputs, 5))
    if quant_format is QuantFormat.FP8:
        values, zeros = values | torch.randint_like(values, 2) << 7, zeros * 0
    scales = torch.rand(outputs, 5) * 4 / most / inputs**0.5
    return QuantizedWeight.of(quant_format, values, scales, zeros, torch.randint(5, (inputs,)))


def linear(kernels, rows, quant_format=None, activation=Activation.NONE, shifted=False):
    weight, norm = random_weight(70, 83, quant_format), _norm(kernels, 83, shifted)
    packed = kernels.pack(Projection(weight, torch.randn(70), norm, activation))
    x, program = _random(kernels, rows, 83), kernels.program()
    out = _random(kernels, rows, packed.outputs)
    program.linear(x, packed, out, None if activation else out)
    program.run(rows)
    return out


def normalize_and_scale(kernels):
    x, gate, out = (_random(kernels, 3, 50) for _ in range(3))
    program = kernels.program()
    program.normalize(x, _norm(kernels, 50), out)
    program.scale(out, Scale(0.5, gate, sigmoid=True), out, x)
    program.scale(out, Scale(2.0, _random(kernels, 3, 1), softcap=1.5), out)
    program.run(3)
    return out


def attention(kernels, heads, causal=True, window=0):
    """A ragged prefill in scattered blocks, and then a step of decoding. A window comes with a soft
    cap, sinks and a norm of the values."""
    kv, batch = PagedKv(15, 1, heads.kv, heads.dim, kernels.buffer), PagedBatch(80, 15)
    kv.pages.fill_(torch.nan)  # What an earlier user left in a block must not matter.
    tables, lengths = torch.randperm(15).view(3, 5).tolist(), [1, 66 if heads.kv == 1 else 18, 5]
    seen = [None] * 3 if causal else [range(0), range(3, 18), range(5)]
    angles, rotation = torch.randn(80, heads.dim // 4), kernels.buffer(80, heads.dim // 4 * 2)
    rotation.copy_(torch.cat([angles.cos(), angles.sin()], 1))
    norms = [_norm(kernels, heads.dim) for _ in range(2 * causal)]
    op = Attention(heads, batch, kv.pages[:, 0], rotation if causal else None, *norms)
    if window:
        sinks = torch.randn(heads.queries).to(kernels.device)
        op = replace(op, softcap=1.5, sinks=sinks, value_norm=_norm(kernels, heads.dim))
    qkv, out = kernels.buffer(80, op.width), kernels.buffer(80, heads.queries * heads.dim)
    program, results = kernels.program(), []
    program.attention(qkv, op, out)
    for spans in ([(0, n) for n in lengths], [(n, n + 1) for n in lengths]):
        rows = batch.fill(Segment(*s, t, k) for s, t, k in zip(spans, tables, seen, strict=True))
        if window:
            batch.skipped[:rows] = (batch.positions[:rows] + 1 - window).clip(0)
        qkv.copy_(torch.randn(qkv.shape))
        program.run(rows)
        results.append(out[:rows].clone())
    return torch.cat(results)


def fused_moe(kernels, quant_format=None, activation=Activation.SWIGLU):
    experts = [
        (
            Projection(random_weight(40, 48, quant_format), activation=activation),
            Projection(random_weight(48, 20, quant_format)),
        )
        for _ in range(4)
    ]
    x, out, logits = _random(kernels, 37, 48), _random(kernels, 37, 48), kernels.buffer(37, 4)
    logits.copy_(torch.rand(37, 4).argsort())  # No rounding makes two of them equal.
    program = kernels.program()
    scales = None if activation is Activation.SWIGLU else torch.rand(4).to(kernels.device)
    program.fused_moe(x, logits, FusedMoe(kernels.pack_experts(experts), 2, True, scales), out)
    program.run(37)
    return out


def delta(kernels):
    filter_, rates, bias = (
        x.to(kernels.device) for x in (torch.randn(4, 64), -torch.rand(2), torch.randn(2))
    )
    op = GatedDeltaRule(1, 2, 12, 20, filter_, rates, bias, _norm(kernels, 20))
    batch = PagedBatch(7, 2)
    states = kernels.buffer(3, sum(op.slot_widths), dtype=torch.float32)
    states.copy_(torch.randn(states.shape))
    x, out = _random(kernels, 7, sum(op.widths)), kernels.buffer(7, 40)
    program = kernels.program()
    program.delta(x, op, batch, states, out)
    batch.fill([Segment(9, 10, [0]), Segment(0, 6, [0])])
    batch.slots[:] = [2] + [0] * 6
    program.run(7)
    return torch.cat([out.flatten().float(), states.flatten()])


CASES = {
    "linear": (linear, 3),
    "layer norm and gelu": (linear, 3, None, Activation.GELU, True),
    "swiglu": (linear, 3, None, Activation.SWIGLU),
    "int4": (linear, 1, QuantFormat.INT4),
    "int4 swiglu": (linear, 67, QuantFormat.INT4, Activation.SWIGLU),
    "int8": (linear, 17, QuantFormat.INT8),
    "fp8": (linear, 5, QuantFormat.FP8),
    "scale": (normalize_and_scale,),
    "attention": (attention, Heads(3, 1, 128)),
    "attention without a mask": (attention, Heads(2, 2, 20), False),
    "windowed attention": (attention, Heads(2, 1, 32), True, 20),
    "moe": (fused_moe,),
    "scaled moe with geglu": (fused_moe, None, Activation.GEGLU_TANH),
    "moe fp8": (fused_moe, QuantFormat.FP8),
    "delta": (delta,),
}


def run(name, kernels):
    torch.manual_seed(0)
    operation, *arguments = CASES[name]
    return operation(kernels, *arguments).float().cpu()
