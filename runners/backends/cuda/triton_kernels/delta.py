"""A gated delta layer, one token at a time."""

import triton
import triton.language as tl


@triton.jit
def causal_conv1d(
    x, states, runs, slots, filter, slot_stride,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
):  # fmt: skip
    """A gated delta layer's convolution, with a program for each sequence and band of channels.

    A run is a sequence's first row and its count of rows.
    """
    first = tl.load(runs + 2 * tl.program_id(0))
    count = tl.load(runs + 2 * tl.program_id(0) + 1)
    slot = tl.load(slots + first).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tap = tl.arange(0, WINDOW)[:, None]
    inside = (channel < CHANNELS) & (slot >= 0)
    past = states + slot * slot_stride + tap * CHANNELS + channel[None, :]
    kept = (tap < TAPS - 1) & inside[None, :]
    weights = tl.load(filter + tap * CHANNELS + channel[None, :], (tap < TAPS) & inside[None, :], 0)
    window = tl.load(past, kept, 0)
    following = tl.broadcast_to(tl.minimum(tap + 1, WINDOW - 1), (WINDOW, BLOCK))
    for row in range(first, first + count):
        at = x + tl.cast(row, tl.int64) * WIDTH + channel
        window = tl.where(tap == TAPS - 1, tl.load(at, inside, 0).to(tl.float32)[None, :], window)
        mixed = tl.sum(window * weights, 0)
        tl.debug_barrier()  # Several threads may read a value that one of them then overwrites.
        tl.store(at, mixed * tl.sigmoid(mixed), inside)
        window = tl.gather(window, following, 0)
    tl.store(past, window, kept)


@triton.jit
def gated_delta_rule(
    x, out, states, runs, slots, rates, step_bias, gain, epsilon, slot_stride,
    WIDTH: tl.constexpr, MEMORY: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """The delta recurrence. A program for each sequence and head keeps its state in registers."""
    first = tl.load(runs + 2 * tl.program_id(0))
    count = tl.load(runs + 2 * tl.program_id(0) + 1)
    slot = tl.load(slots + first).to(tl.int64)
    head = tl.program_id(1)
    k = tl.arange(0, KEYS)
    v = tl.arange(0, VALUES)
    in_key = k < KEY_DIM
    in_value = v < VALUE_DIM
    state = states + slot * slot_stride + MEMORY
    cells = state + (head * KEY_DIM + k[:, None]) * VALUE_DIM + v[None, :]
    kept = in_key[:, None] & in_value[None, :] & (slot >= 0)
    memory = tl.load(cells, kept, 0)
    for row in range(first, first + count):
        at = x + tl.cast(row, tl.int64) * WIDTH
        own = at + head // (HEADS // KEY_HEADS) * KEY_DIM + k
        query = tl.load(own, in_key, 0).to(tl.float32)
        key = tl.load(own + KEY_HEADS * KEY_DIM, in_key, 0).to(tl.float32)
        values = at + 2 * KEY_HEADS * KEY_DIM
        value = tl.load(values + head * VALUE_DIM + v, in_value, 0).to(tl.float32)
        gate = tl.load(values + (HEADS + head) * VALUE_DIM + v, in_value, 0).to(tl.float32)
        scalars = values + 2 * HEADS * VALUE_DIM + head
        strength = tl.sigmoid(tl.load(scalars).to(tl.float32))
        step = tl.load(scalars + HEADS).to(tl.float32) + tl.load(step_bias + head)
        softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        memory *= tl.exp(tl.load(rates + head) * softplus)
        memory += key[:, None] * ((value - tl.sum(memory * key[:, None], 0)) * strength)[None, :]
        result = tl.sum(memory * query[:, None], 0)
        inverse_rms = tl.rsqrt(tl.sum(result * result) / VALUE_DIM + epsilon)
        result *= inverse_rms * tl.load(gain + v, in_value, 0)
        target = out + (tl.cast(row, tl.int64) * HEADS + head) * VALUE_DIM + v
        tl.store(target, result * gate * tl.sigmoid(gate), in_value)
    tl.store(cells, memory, kept)
