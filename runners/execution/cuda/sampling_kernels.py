"""The sampler's Triton kernel, which follows execution/sampling.py without sorting anything.

A token's weight is exp((score - peak) / temperature), a float from 0 to 1. Its key is that float's
bits, which rank as it does. Its mass is the weight in fixed point, so sums are exact in any order.
Cut-offs are found by searching the range of keys.
"""

import triton
import triton.language as tl

from triptych.runners.execution.sampling import BANNED_LOGIT

FRACTION_BITS = tl.constexpr(31)  # top_p and the random number come as multiples of 2**-31.
UNIT_MASS = tl.constexpr(2.0**40)  # Of a weight of 1. Sums fit int64 for up to 2**22 tokens.
TOP_KEY = tl.constexpr(0x3F800000)  # Of a weight of 1.
WAYS = tl.constexpr(4)  # The parts that a pass of the search cuts its range into.
BANNED = tl.constexpr(BANNED_LOGIT)

# The columns of the two tables that hold each row's settings. The last three say where the row is
# in `counts`, `masks` and `randoms`, and are -1 if it has no penalties, grammar or temperature.
TEMPERATURE, MIN_P, REPETITION, PRESENCE, FREQUENCY, FLOATS = map(tl.constexpr, range(6))
TOP_K, TOP_P, COUNTS_ROW, MASK_ROW, RANDOM_ROW, INTEGERS = map(tl.constexpr, range(6))


@triton.jit
def _score(
    logits, scores, biased, floats, counts, counts_row, masks, mask_row,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes a row's scores over its biases. Returns the best, the first id that has it, and
    whether the logits are bad: their largest is not finite."""
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    best_ids = tl.zeros([BLOCK], tl.int32)
    largest = tl.full([BLOCK], -float("inf"), tl.float32)
    for first in range(0, PADDED, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        inside = ids < VOCAB
        values = tl.load(logits + ids, inside, -float("inf")).to(tl.float32)
        largest = tl.maximum(largest, tl.where(values == values, values, float("inf")))
        bias = tl.load(scores + ids, inside & (biased > 0), 0.0)
        values += bias
        if counts_row >= 0:
            cells = tl.load(counts + counts_row * VOCAB + ids, inside, 0)
            repetition = tl.where(cells > 0, tl.load(floats + REPETITION), 1.0)
            values = tl.where(values > 0, values / repetition, values * repetition)
            penalty = tl.load(floats + PRESENCE) + tl.load(floats + FREQUENCY) * (cells >> 1)
            values -= tl.where(cells > 1, penalty, 0.0)
        values = tl.where(bias <= BANNED, bias, values)
        if mask_row >= 0:
            words = tl.load(masks + mask_row * ((VOCAB + 31) // 32) + (ids >> 5), inside, 0)
            values = tl.where(((words >> (ids & 31)) & 1) != 0, values, -float("inf"))
        tl.store(scores + ids, values)
        best_ids = tl.where(values > best, ids, best_ids)
        best = tl.where(values > best, values, best)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, best_ids, VOCAB))
    return peak, token, tl.abs(tl.max(largest)) == float("inf")


@triton.jit
def _amount(key, COUNT: tl.constexpr):
    """What a token adds to a sum: its mass, or with COUNT, 1. A weight of 0 adds nothing."""
    if COUNT:
        amount = (key > 0).to(tl.int64)
    else:
        amount = (key.to(tl.float32, bitcast=True) * UNIT_MASS).to(tl.int64)
    return amount


@triton.jit
def _share(total, fraction):
    """A fraction of a mass, rounded down. It takes two products, since one would overflow."""
    upper = total >> FRACTION_BITS
    return upper * fraction + (((total - (upper << FRACTION_BITS)) * fraction) >> FRACTION_BITS)


@triton.jit
def _sum_from(keys, floor, COUNT: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    """The sum over the tokens whose keys reach the floor."""
    sums = tl.zeros([BLOCK], tl.int64)
    for first in range(0, PADDED, BLOCK):
        key = tl.load(keys + first + tl.arange(0, BLOCK))
        sums += tl.where(key >= floor, _amount(key, COUNT), 0)
    return tl.sum(sums)


@triton.jit
def _cut_off(keys, target, COUNT: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    """The largest floor for which `_sum_from` reaches a positive target, or 0 if none does."""
    low = tl.full([], 0, tl.int32)
    high = tl.full([], TOP_KEY, tl.int32)
    while low < high:
        step = (high - low) // WAYS + 1
        pivots = low + step * tl.arange(0, WAYS)
        sums = tl.zeros([WAYS, BLOCK], tl.int64)
        least = tl.zeros([1, BLOCK], tl.int32) + high
        most = tl.zeros([1, BLOCK], tl.int32) + low
        for first in range(0, PADDED, BLOCK):
            key = tl.load(keys + first + tl.arange(0, BLOCK)[None, :])
            sums += tl.where(key >= pivots[:, None], _amount(key, COUNT), 0)
            least = tl.minimum(least, tl.where(key >= low, key, high))
            most = tl.maximum(most, tl.where(key <= high, key, low))
        reached = tl.max(tl.where(tl.sum(sums, 1) >= target, pivots, low))
        # The answer is some token's key. Closing in on those ends the search many passes sooner.
        high = tl.minimum(reached + step - 1, tl.max(most))
        low = tl.maximum(reached, tl.min(least))
    return tl.minimum(low, high)


@triton.jit
def _passing(keys, low, high, target, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    """The id at which the running mass of the keys from `low` to `high` passes the target, or
    PADDED if it never does."""
    first = tl.full([], 0, tl.int32)
    found = tl.full([], PADDED, tl.int32)
    while (first < PADDED) & (found == PADDED):
        ids = first + tl.arange(0, BLOCK)
        key = tl.load(keys + ids)
        mass = tl.where((key >= low) & (key <= high), _amount(key, False), 0)
        total = tl.sum(mass)
        if total > target:
            found = tl.min(tl.where(tl.cumsum(mass, 0) > target, ids, PADDED))
        target -= total
        first += BLOCK
    return found


@triton.jit
def _draw(
    scores, peak, uniform, floats, integers, PADDED: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Overwrites a row's scores with their keys, and returns the id that `uniform` picks."""
    keys = scores.to(tl.pointer_type(tl.int32))
    temperature = tl.load(floats + TEMPERATURE)
    masses = tl.zeros([BLOCK], tl.int64)
    tl.debug_barrier()  # A thread may go on to read what another has written.
    for first in range(0, PADDED, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        weight = tl.exp((tl.load(scores + ids) - peak) / temperature)
        key = tl.where(weight > 0, tl.minimum(weight, 1.0), 0.0).to(tl.int32, bitcast=True)
        tl.store(keys + ids, key)
        masses += _amount(key, False)
    tl.debug_barrier()

    top_k = tl.load(integers + TOP_K)
    top_p = tl.load(integers + TOP_P)
    total = tl.sum(masses)
    floor = tl.load(floats + MIN_P).to(tl.int32, bitcast=True)
    if top_k > 0:
        last = _cut_off(keys, top_k, True, PADDED, BLOCK)
        ties = top_k - _sum_from(keys, last + 1, True, PADDED, BLOCK)
        total = _sum_from(keys, last + 1, False, PADDED, BLOCK) + ties * _amount(last, False)
    if (top_p >> FRACTION_BITS) == 0:
        nucleus = tl.maximum(_share(total, top_p), 1)
        floor = tl.maximum(floor, _cut_off(keys, nucleus, False, PADDED, BLOCK))
    if floor > 0:
        total = tl.minimum(total, _sum_from(keys, floor, False, PADDED, BLOCK))

    # With top_k, the random number counts along the ranking, and otherwise along the ids.
    target = _share(total, uniform)
    ceiling = tl.full([], TOP_KEY, tl.int32)
    if top_k > 0:
        floor = _cut_off(keys, target + 1, False, PADDED, BLOCK)
        ceiling = floor
        target -= _sum_from(keys, floor + 1, False, PADDED, BLOCK)
    return _passing(keys, floor, ceiling, target, PADDED, BLOCK)


@triton.jit
def sample(
    logits, scores, biased, floats, integers, counts, masks, randoms, results,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Has a program for each row. `results` gets the rows' tokens, and then whether their logits
    were bad. `scores` is scratch memory of [rows, PADDED]; if `biased`, it starts as amounts to
    add to the logits, with BANNED for a banned token."""
    row = tl.program_id(0).to(tl.int64)
    floats = floats + row * FLOATS
    integers = integers + row * INTEGERS
    scores = scores + row * PADDED
    counts_row = tl.load(integers + COUNTS_ROW)
    peak, token, bad = _score(
        logits + row * VOCAB, scores, biased, floats, counts, counts_row,
        masks, tl.load(integers + MASK_ROW), VOCAB, PADDED, BLOCK,
    )  # fmt: skip
    random_row = tl.load(integers + RANDOM_ROW)
    if random_row >= 0:
        upper_bits = tl.load(randoms + random_row) >> (64 - FRACTION_BITS)
        uniform = upper_bits & (2**FRACTION_BITS - 1)
        found = _draw(scores, peak, uniform, floats, integers, PADDED, BLOCK)
        token = tl.where(found < VOCAB, found, token)  # Scores that are not finite find none.
    tl.store(results + row, token)
    tl.store(results + tl.num_programs(0) + row, bad)
    if counts_row >= 0:
        tl.atomic_add(counts + counts_row * VOCAB + token, 2)
