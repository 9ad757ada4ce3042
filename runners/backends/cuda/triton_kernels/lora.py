"""The two products of all a step's adapters. LoraBatch explains `tiles` and the directories.

A program takes every so many tiles, so that a graph's grid need not know how many there are.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["projection"])
def lora_shrink(
    x, inner, tiles, projection,
    INPUTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """inner[row, split] = x[row] @ down.T, over one split of the inputs and 16 of the rank."""
    r = tl.program_id(1) * 16 + tl.arange(0, 16)
    split = tl.program_id(2)
    for tile in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        entry = tiles + (tile + 1) * 17
        listing = tl.load(entry).to(tiles.dtype) + 3 * projection
        rank = tl.load(listing + 2)
        if tl.program_id(1) * 16 < rank:
            down = tl.multiple_of(tl.load(listing).to(x.dtype), 16)
            row = tl.load(entry + 1 + tl.arange(0, 16))[:, None]
            sums = tl.zeros([16, 16], tl.float32)
            for start in range(split * STEP, INPUTS, SPLITS * STEP):
                k = tl.multiple_of(start, STEP) + tl.arange(0, STEP)[None, :]
                a = tl.load(x + row * INPUTS + k, (row >= 0) & (k < INPUTS), 0)
                b = tl.load(down + r[:, None] * INPUTS + k, (r < rank)[:, None] & (k < INPUTS), 0)
                sums += tl.dot(a, tl.trans(b), input_precision="ieee")
            tl.store(inner + (row * SPLITS + split) * RANK + r[None, :], sums, row >= 0)


@triton.jit(do_not_specialize=["projection"])
def lora_expand(
    inner, y, tiles, projection,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """y[row] += inner[row].sum(0) @ up, for one band of columns."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for tile in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        entry = tiles + (tile + 1) * 17
        listing = tl.load(entry).to(tiles.dtype) + 3 * projection
        rank = tl.load(listing + 2).to(tl.int32)
        if rank > 0:
            up = tl.multiple_of(tl.load(listing + 1).to(y.dtype), 16)
            row = tl.load(entry + 1 + tl.arange(0, 16))[:, None]
            own = y + row * OUTPUTS + column
            inside = (row >= 0) & (column < OUTPUTS)
            sums = tl.load(own, inside, 0).to(tl.float32)
            for start in range(0, rank, 16):
                r = start + tl.arange(0, 16)
                a = tl.zeros([16, 16], tl.float32)
                for split in tl.static_range(SPLITS):
                    a += tl.load(inner + (row * SPLITS + split) * RANK + r[None, :], row >= 0, 0)
                in_up = (r < rank)[:, None] & (column < OUTPUTS)
                b = tl.load(up + r[:, None] * OUTPUTS + column, in_up, 0)
                sums += tl.dot(a.to(b.dtype), b, input_precision="ieee")
            tl.store(own, sums, inside)
