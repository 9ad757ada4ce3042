"""Norms, activations, and the rounding of activations to FP8."""

import triton
import triton.language as tl


@triton.jit
def normalize(x, gain, shift, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A layer norm, or with no shift an RMS norm. It has a program for each row."""
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    inside = column < WIDTH
    values = tl.load(x + at, inside, 0).to(tl.float32)
    if shift is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0)
    inverse_rms = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    values *= inverse_rms * tl.load(gain + column, inside, 0)
    if shift is not None:
        values += tl.load(shift + column, inside, 0)
    tl.store(out + at, values, inside)


@triton.jit
def activate(
    x, out, WIDTH: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr
):
    """An activation. If GATED, it takes a row's first half, and multiplies the second by that."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = x + row * (1 + GATED) * WIDTH + column
    inside = column < WIDTH
    y = tl.load(own, inside, 0).to(tl.float32)
    if FUNCTION == "silu":
        y *= tl.sigmoid(y)
    elif FUNCTION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 * z).
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    else:
        tl.static_assert(FUNCTION == "quick_gelu")
        y *= tl.sigmoid(1.702 * y)
    if GATED:
        y *= tl.load(own + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, y, inside)


@triton.jit(do_not_specialize=["rows"])
def quantize_fp8(
    x, codes, scales, rows, WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
):
    """Rounds to E4M3, with a program and a scale for each row and group of columns.

    `scales` is [groups, the grid's rows]. Any of those past `rows` become zeros.
    """
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    at = row * WIDTH + group * GROUP + column
    inside = column < GROUP
    values = tl.load(x + at, inside & (row < rows), 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-10) / 448
    tl.store(codes + at, tl.clamp(values / scale, -448, 448).to(tl.float8e4nv), inside)
    tl.store(scales + group * tl.num_programs(0) + row, scale)
