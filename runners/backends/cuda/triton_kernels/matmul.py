"""Products with packed weights, and with experts."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def grouped_matmul(
    x, weight, scales, zeros, groups, order, out, edges, rows,
    COUNT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, STORED: tl.constexpr,
    GROUPS: tl.constexpr, FORMAT: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """out = x @ weight.T for StackedWeights, with a program for each tile of the result.

    With `edges`, each of COUNT experts takes the rows between two edges, in tiles of its own. Codes
    enter the product as they are, since a step's inputs share a scale that can follow it.
    """
    if edges is not None:
        each = tl.arange(0, EXPERTS)
        starts = tl.load(edges + each, each < COUNT, 0)
        tiles = tl.cdiv(tl.load(edges + each + 1, each < COUNT, 0) - starts, ROWS)
        earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
        expert = tl.sum(earlier.to(tl.int32)).to(tl.int64)
        if expert >= COUNT:
            return
        tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))
        first = tl.load(edges + expert) + tile * ROWS
        end = tl.load(edges + expert + 1)
    else:
        expert = tl.zeros([], tl.int64)
        first = tl.program_id(0) * ROWS
        end = rows
    row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_weight = column < OUTPUTS
    weight_row = (expert * OUTPUTS + column)[:, None]
    steps: tl.constexpr = (STORED + STEP - 1) // STEP
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        k = step * STEP + tl.arange(0, STEP)[None, :]
        if order is not None:
            source = tl.load(order + expert * STORED + k)
            a = tl.load(x + row * INPUTS + source, (row < end) & (source >= 0), 0)
        else:
            a = tl.load(x + row * INPUTS + k, (row < end) & (k < INPUTS), 0)
        if FORMAT == 1:  # INT4 has two codes in a byte.
            pair = step * (STEP // 2) + tl.arange(0, STEP // 2)[None, :]
            pairs: tl.constexpr = (STORED + 1) // 2
            b = tl.load(weight + weight_row * pairs + pair, in_weight[:, None] & (pair < pairs), 0)
            b = tl.interleave(b & 15, b >> 4)
        else:
            b = tl.load(weight + weight_row * STORED + k, in_weight[:, None] & (k < STORED), 0)
        if FORMAT == 0:
            sums += tl.dot(a, tl.trans(b), input_precision="ieee")
        else:
            at = (expert * GROUPS + tl.load(groups + expert * steps + step)) * OUTPUTS + column
            scale = tl.load(scales + at, in_weight, 0)
            if FORMAT == 3:  # sm_80 has no FP8. As a float16's top bits, a code is 256 times less.
                bits = (b.to(tl.uint16) & 127) << 7 | (b.to(tl.uint16) & 128) << 8
                codes = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
                scale *= 256
            else:
                codes = b.to(tl.float32) - tl.load(zeros + at, in_weight, 0)[:, None]
            product = tl.dot(a, tl.trans(codes.to(a.dtype)), input_precision="ieee")
            sums += product * scale[None, :]
    tl.store(out + row * OUTPUTS + column[None, :], sums, (row < end) & in_weight[None, :])


@triton.jit
def dequantize_int4(
    words, scales_and_zeros, out, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr
):
    """Widens a weight from the layout of torch's int4 product. A program has 8 rows of 128 inputs.

    Such a tile is [row, lane, quarter] in words of 32 bits. A word has inputs 2 * lane + 8 * i of
    its quarter in the nibbles i of its low half, and the inputs after those in its high half.
    """
    row = tl.arange(0, 8)[:, None]
    k = tl.arange(0, 128)[None, :]
    tile = tl.program_id(0).to(tl.int64) * (INPUTS // 128) + tl.program_id(1)
    word = tl.load(words + tile * 128 + row * 16 + k % 8 // 2 * 4 + k // 32)
    code = (word >> (k % 32 // 8 * 4 + k % 2 * 16)) & 15
    output = tl.program_id(0).to(tl.int64) * 8 + row
    column = tl.program_id(1) * 128 + k
    pair = scales_and_zeros + (column // GROUP * OUTPUTS + output) * 2
    scale = tl.load(pair).to(tl.float32)
    zero = tl.load(pair + 1).to(tl.float32)
    tl.store(out + output * INPUTS + column, (code - 8).to(tl.float32) * scale + zero)
