"""Attention on pages in the HND layout, whose rows are PADDED wide."""

import triton
import triton.language as tl


@triton.jit
def rope_and_cache_kv(
    qkv, pages, positions, table_starts, tables, rotation, query_gain, key_gain, value_gain,
    epsilon, block_stride, head_stride,
    HEADS: tl.constexpr, STORED: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROTARY: tl.constexpr, BAND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Applies the norms and RoPE in place, and copies keys and values to their pages.

    It has a program for each row and band of query or key heads. Padding has the position -1.
    """
    row = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * BAND + tl.arange(0, BAND)[:, None]
    own = qkv + (row * (HEADS + 2 * STORED) + head) * DIM
    inside = d < DIM
    real = inside & (head < HEADS + STORED)
    half: tl.constexpr = ROTARY // 2
    partner = tl.where(d < half, d + half, tl.where(d < ROTARY, d - half, d))
    x = tl.load(own + d, real, 0).to(tl.float32)
    other = tl.load(own + partner, real, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + epsilon)
    if query_gain is not None:
        x *= tl.where(head < HEADS, scale * tl.load(query_gain + d, inside, 0), 1.0)
        other *= tl.where(head < HEADS, scale * tl.load(query_gain + partner, inside, 0), 1.0)
    if key_gain is not None:
        x *= tl.where(head < HEADS, 1.0, scale * tl.load(key_gain + d, inside, 0))
        other *= tl.where(head < HEADS, 1.0, scale * tl.load(key_gain + partner, inside, 0))
    if rotation is not None:
        angle = rotation + row * ROTARY + tl.minimum(d, partner)
        cos = tl.where(d < ROTARY, tl.load(angle, d < ROTARY, 0).to(tl.float32), 1.0)
        sin = tl.load(angle + half, d < ROTARY, 0).to(tl.float32)
        x = x * cos + tl.where(d < half, -other, other) * sin
    is_key = real & (head >= HEADS)
    value = tl.load(own + STORED * DIM + d, is_key, 0).to(tl.float32)
    tl.debug_barrier()  # Other threads must have read these values first.
    tl.store(own + d, x, real)
    if value_gain is not None:
        value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / DIM + epsilon)
        value *= tl.load(value_gain + d, inside, 0)
        tl.store(own + STORED * DIM + d, value, is_key)
    if STORED:
        position = tl.load(positions + row)
        if position >= 0:
            block = tl.load(tables + tl.load(table_starts + row) + position // 16).to(tl.int64)
            page = pages + block * block_stride + (head - HEADS).to(tl.int64) * head_stride
            tl.store(page + position % 16 * PADDED + d, x, is_key)
            tl.store(page + (16 + position % 16) * PADDED + d, value, is_key)


@triton.jit(do_not_specialize=["tile_count"])
def paged_attention(
    qkv, out, partials, pages, tiles, owners, ends, tile_count, table_starts, visible, skipped,
    tables, sinks, scale, block_stride, head_stride,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
    SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Attention over paged KV, with a program for each KV head and split of a tile's keys.

    KeySplits explains `tiles`, `owners`, `ends` and the slots of `partials`.
    `merge_attention_splits` must follow. Scores, sinks aside, and SOFTCAP are powers of two.
    """
    tile = tl.load(owners + tl.program_id(0))
    kv_head = tl.program_id(1)
    if tile == tile_count:
        return
    before = tl.load(ends + tile - 1, tile > 0, 0)
    split = tl.program_id(0) - before
    splits = tl.load(ends + tile) - before
    first = tl.load(tiles + 2 * tile)
    count = tl.load(tiles + 2 * tile + 1)
    query = tl.arange(0, QUERIES)
    d = tl.arange(0, BLOCK)
    row = (first + query // GROUP).to(tl.int64)
    head = kv_head * GROUP + query % GROUP
    real = query < count * GROUP
    inside = d < DIM
    wanted = real[:, None] & inside[None, :]
    q = tl.load(qkv + (row * WIDTH + head * DIM)[:, None] + d[None, :], wanted, 0)
    stops = tl.load(visible + row, real, 0)
    skips = tl.load(skipped + row, real, 0)
    lowest = tl.load(skipped + first)  # The blocks before this key's may have been freed.
    table = tables + tl.load(table_starts + first)
    context = tl.max(stops)
    heads_pages = pages + kv_head.to(tl.int64) * head_stride
    steps = tl.cdiv(tl.cdiv(context, KEYS) - lowest // KEYS, splits)
    begin = (lowest // KEYS + split * steps) * KEYS

    old_max = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, BLOCK], tl.float32)
    if sinks is not None:
        old_max = tl.where(split == 0, tl.load(sinks + head) * 1.4426950408889634, old_max)
        total = tl.where(split == 0, 1.0, total)
    for start in range(begin, tl.minimum(begin + steps * KEYS, context), KEYS):
        key = start + tl.arange(0, KEYS)
        stored = (key < context) & (key >= lowest)
        page = heads_pages + tl.load(table + key // 16, stored, 0).to(tl.int64) * block_stride
        at = (page + key % 16 * PADDED)[:, None] + d[None, :]
        k = tl.load(at, stored[:, None] & inside[None, :], 0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        seen = (key[None, :] < stops[:, None]) & (key[None, :] >= skips[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(old_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(old_max - new_max)
        v = tl.load(at + 16 * PADDED, stored[:, None] & inside[None, :], 0)
        sums = sums * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        old_max = new_max

    result = sums / tl.maximum(total, 1e-30)[:, None]
    if splits == 1:
        tl.store(out + ((row * HEADS + head) * DIM)[:, None] + d[None, :], result, wanted)
    else:  # The split's result, and then the logarithm of its weight.
        slot = 2 * (before - tile) + split
        own = partials + ((slot * (HEADS // GROUP) + kv_head) * QUERIES + query) * (BLOCK + 4)
        tl.store(own[:, None] + d[None, :], result, real[:, None])
        tl.store(own + BLOCK, old_max + tl.log2(tl.maximum(total, 1e-30)), real)


@triton.jit
def merge_attention_splits(
    partials, out, tiles, ends,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr,
    BLOCK: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """Merges the splits of `paged_attention`, BAND at a time. It has a program a tile and head."""
    tile = tl.program_id(0)
    head = tl.program_id(1)
    d = tl.arange(0, BLOCK)
    before = tl.load(ends + tile - 1, tile > 0, 0)
    splits = tl.load(ends + tile) - before
    if splits == 1:
        return
    first = tl.load(tiles + 2 * tile).to(tl.int64)
    for row in range(tl.load(tiles + 2 * tile + 1)):
        old_max = tl.full([], -1e30, tl.float32)
        total = tl.zeros([], tl.float32)
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, splits, BAND):
            split = start + tl.arange(0, BAND)
            place = (2 * (before - tile) + split) * (HEADS // GROUP) + head // GROUP
            own = partials + (place * QUERIES + row * GROUP + head % GROUP) * (BLOCK + 4)
            logarithms = tl.load(own + BLOCK, split < splits, -float("inf"))
            results = tl.load(own[:, None] + d[None, :], (split < splits)[:, None], 0)
            new_max = tl.maximum(old_max, tl.max(logarithms))
            weights = tl.exp2(logarithms - new_max)
            rescale = tl.exp2(old_max - new_max)
            sums = sums * rescale + tl.sum(results * weights[:, None], 0)
            total = total * rescale + tl.sum(weights)
            old_max = new_max
        tl.store(out + ((first + row) * HEADS + head) * DIM + d, sums / total, d < DIM)


@triton.jit
def join_block_tables(tables, table_starts, indptr, indices, BLOCK: tl.constexpr):
    """Copies each row's table to `indices`, between its edges in `indptr`. A program has a row."""
    row = tl.program_id(0)
    table = tables + tl.load(table_starts + row)
    first = tl.load(indptr + row)
    count = tl.load(indptr + row + 1) - first
    for start in range(0, count, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        tl.store(indices + first + entry, tl.load(table + entry, entry < count), entry < count)
