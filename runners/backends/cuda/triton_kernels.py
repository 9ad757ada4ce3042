"""The Triton kernels. They store in the buffers' type and compute in float32.

A name in capitals is fixed when a kernel is compiled. Row counts come from the grid or from memory,
so no batch size compiles anything.
"""

import triton
import triton.language as tl


@triton.jit
def normalize(x, gain, shift, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A layer norm, or with no shift an RMS norm. It has a program for each row."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(x + at, inside, 0).to(tl.float32)
    if shift is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0)
    inverse_rms = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    values *= inverse_rms * tl.load(gain + column, inside, 0)
    if shift is not None:
        values += tl.load(shift + column, inside, 0)
    tl.store(out + at, values, inside)


@triton.jit
def swiglu(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    value = tl.load(x + (row * 2 + 1) * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * value, column < WIDTH)


@triton.jit
def rope_and_cache_kv(
    qkv, pages, positions, table_starts, tables, rotation, query_gain, key_gain, value_gain,
    epsilon, block_stride, head_stride,
    HEADS: tl.constexpr, STORED: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROTARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Applies the QK norms and RoPE, and writes keys and values to their pages.

    It has a program for each row and each query or key head. A row of padding has the position -1.
    """
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    own, inside = qkv + (row * (HEADS + 2 * STORED) + head) * DIM, d < DIM
    half: tl.constexpr = ROTARY // 2
    partner = tl.where(d < half, d + half, tl.where(d < ROTARY, d - half, d))
    x = tl.load(own + d, inside, 0).to(tl.float32)
    other = tl.load(own + partner, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / DIM + epsilon)
    if query_gain is not None:  # noqa: SIM102  The outer test is made at compile time.
        if head < HEADS:
            x *= scale * tl.load(query_gain + d, inside, 0)
            other *= scale * tl.load(query_gain + partner, inside, 0)
    if key_gain is not None:  # noqa: SIM102
        if head >= HEADS:
            x *= scale * tl.load(key_gain + d, inside, 0)
            other *= scale * tl.load(key_gain + partner, inside, 0)
    if rotation is not None:
        angle = rotation + row * ROTARY + tl.minimum(d, partner)
        cos = tl.load(angle, d < ROTARY, 1).to(tl.float32)
        sin = tl.load(angle + half, d < ROTARY, 0).to(tl.float32)
        x = x * cos + tl.where(d < half, -other, other) * sin
    tl.debug_barrier()  # Other threads must have read their partners first.
    position = tl.load(positions + row)
    if head < HEADS:
        tl.store(own + d, x, inside)
    elif position >= 0:
        block = tl.load(tables + tl.load(table_starts + row) + position // 16).to(tl.int64)
        page = pages + block * block_stride + (head - HEADS).to(tl.int64) * head_stride
        tl.store(page + d * 16 + position % 16, x, inside)
        value = tl.load(own + STORED * DIM + d, inside, 0).to(tl.float32)
        if value_gain is not None:
            value *= tl.rsqrt(tl.sum(value * value) / DIM + epsilon)
            value *= tl.load(value_gain + d, inside, 0)
        tl.store(page + (16 + position % 16) * PADDED + d, value, inside)


@triton.jit
def paged_attention(
    qkv, out, partials, pages, tiles, table_starts, visible, skipped, tables, sinks,
    scale, block_stride, head_stride,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, SPLITS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    BLOCK: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Attention over paged KV, with a program for each tile, KV head and split of the keys.

    A tile is a first row and a count of rows, all of one sequence. With several splits,
    `merge_attention_splits` must follow. Scores, sinks aside, and SOFTCAP are powers of two.
    """
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    query, d = tl.arange(0, QUERIES), tl.arange(0, BLOCK)
    row, head = (first + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    real, inside = query < count * GROUP, d < DIM
    wanted = real[:, None] & inside[None, :]
    q = tl.load(qkv + (row * WIDTH + head * DIM)[:, None] + d[None, :], wanted, 0)
    ends, skips = tl.load(visible + row, real, 0), tl.load(skipped + row, real, 0)
    lowest = tl.load(skipped + first)  # The blocks before this key's may have been freed.
    table, context = tables + tl.load(table_starts + first), tl.max(ends)
    heads_pages = pages + kv_head.to(tl.int64) * head_stride

    old_max = tl.full([QUERIES], -1e30, tl.float32)
    total, sums = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, BLOCK], tl.float32)
    if sinks is not None:
        old_max = tl.where(split == 0, tl.load(sinks + head) * 1.4426950408889634, old_max)
        total = tl.where(split == 0, 1.0, total)
    for start in range((lowest // KEYS + split) * KEYS, context, SPLITS * KEYS):
        key = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        # Whole pages are read, so that loads stay wide. What lies past the end is then replaced.
        paged = (key // 16 * 16 < context) & (key // 16 >= lowest // 16)
        page = heads_pages + tl.load(table + key // 16, paged, 0).to(tl.int64) * block_stride
        k = tl.load((page + key % 16)[None, :] + d[:, None] * 16, inside[:, None], 0)
        scores = tl.dot(q, k, input_precision="ieee") * scale
        if SOFTCAP:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        seen = (key[None, :] < ends[:, None]) & (key[None, :] >= skips[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(old_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(old_max - new_max)
        stored = ((key < context) & (key >= lowest))[:, None] & inside[None, :]
        v = tl.load((page + (16 + key % 16) * PADDED)[:, None] + d[None, :], stored, 0)
        sums = sums * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total, old_max = total * rescale + tl.sum(weights, 1), new_max

    result, place = sums / tl.maximum(total, 1e-30)[:, None], row * HEADS + head
    if SPLITS == 1:
        tl.store(out + (place * DIM)[:, None] + d[None, :], result, wanted)
    else:  # Each split's result, and then the logarithm of its weight.
        own = partials + (place * SPLITS + split) * (DIM + 1)
        tl.store(own[:, None] + d[None, :], result, wanted)
        tl.store(own + DIM, old_max + tl.log2(tl.maximum(total, 1e-30)), real)


@triton.jit
def merge_attention_splits(
    partials, out, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
):
    """Merges the splits of `paged_attention`. It has a program for each row and head."""
    place, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own = partials + (place * SPLITS + tl.arange(0, SPLITS)) * (DIM + 1)
    logarithms = tl.load(own + DIM)
    weights = tl.exp2(logarithms - tl.max(logarithms))
    results = tl.load(own[:, None] + d[None, :], (d < DIM)[None, :], 0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + place * DIM + d, merged, d < DIM)


@triton.jit(do_not_specialize=["rows"])
def grouped_matmul(
    x, weight, scales, zeros, groups, out, edges, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUPS: tl.constexpr, FORMAT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """out = x @ weight.T, where the weight may be quantised.

    With `edges`, there is a weight for each expert, and the first program id is an expert, which
    takes the rows between two edges. Without, that id is a tile of rows.
    """
    if edges is not None:
        expert = tl.program_id(0).to(tl.int64)
        first, end = tl.load(edges + expert).to(tl.int32), tl.load(edges + expert + 1).to(tl.int32)
    else:
        expert, first = tl.zeros([], tl.int64), tl.program_id(0) * ROWS
        end = tl.minimum(first + ROWS, rows)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    clamped = tl.minimum(column, OUTPUTS - 1)
    weight_row = expert * OUTPUTS + clamped
    for start in range(first, end, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for offset in range(0, INPUTS, STEP):
            k = offset + tl.arange(0, STEP)
            inside = (k < INPUTS)[:, None]
            in_x = (row < end)[:, None] & (k < INPUTS)[None, :]
            a = tl.load(x + row[:, None] * INPUTS + k[None, :], in_x, 0)
            if FORMAT == 1:  # INT4 has two codes in a byte.
                pairs = weight + weight_row[None, :] * ((INPUTS + 1) // 2) + k[:, None] // 2
                b = (tl.load(pairs, inside, 0).to(tl.int32) >> (k[:, None] % 2 * 4)) & 15
            else:
                b = tl.load(weight + weight_row[None, :] * INPUTS + k[:, None], inside, 0)
            # sm_80 has no FP8. As a float16's top bits, an FP8 code is 256 times too small.
            if FORMAT == 3:
                bits = (b.to(tl.uint16) & 127) << 7 | (b.to(tl.uint16) & 128) << 8
                b = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
            if FORMAT != 0:
                group = tl.load(groups + expert * INPUTS + k, k < INPUTS, 0)
                at = (expert * GROUPS + group)[:, None] * OUTPUTS + clamped[None, :]
                b = (b.to(tl.float32) - tl.load(zeros + at)) * tl.load(scales + at)
            sums += tl.dot(a, b.to(a.dtype), input_precision="ieee")
        written = (row < end)[:, None] & (column < OUTPUTS)[None, :]
        tl.store(out + row[:, None] * OUTPUTS + column[None, :], sums, written)


@triton.jit
def causal_conv1d(
    x, states, runs, slots, filter, slot_stride,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
):  # fmt: skip
    """A gated delta layer's convolution, with a program for each sequence and band of channels.

    A run is a sequence's first row and its count of rows.
    """
    first, count = tl.load(runs + 2 * tl.program_id(0)), tl.load(runs + 2 * tl.program_id(0) + 1)
    slot = tl.load(slots + first).to(tl.int64)
    channel, tap = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WINDOW)[:, None]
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
    first, count = tl.load(runs + 2 * tl.program_id(0)), tl.load(runs + 2 * tl.program_id(0) + 1)
    slot, head = tl.load(slots + first).to(tl.int64), tl.program_id(1)
    k, v = tl.arange(0, KEYS), tl.arange(0, VALUES)
    in_key, in_value = k < KEY_DIM, v < VALUE_DIM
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
