import itertools

import pytest
import torch

from triptych.runners.backends.interface import Attention, Heads, Norm, allocate_kv
from triptych.runners.backends.paged_batch import PagedBatch, Segment
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.interface.request import AttentionWindow

HEADS = [Heads(9, 3, 64), Heads(2, 2, 72), Heads(4, 1, 6), Heads(14, 2, 20)]
LENGTHS = [1, 37, 301]
SEEN = [range(0), range(37), range(21, 290)]


def attend(kernels, heads, causal, cuts=(), window=None):
    """Three sequences in scattered blocks, in steps that end at the cuts."""
    torch.manual_seed(0)
    kv, batch = allocate_kv(kernels, 60, 1, heads.kv, heads.dim), PagedBatch(sum(LENGTHS), 60)
    kv.fill_(torch.nan)  # What an earlier user left in a block must not matter.
    tables = torch.randperm(60).view(3, 20).tolist()
    inputs = [torch.randn(n, (heads.queries + 2 * heads.kv) * heads.dim) * 2 for n in LENGTHS]
    angles = torch.randn(max(LENGTHS), heads.dim // (4 if heads.dim == 72 else 2))
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    qkv, rotation = torch.cat(inputs), torch.zeros(sum(LENGTHS), rotations.shape[1])
    out = torch.zeros(sum(LENGTHS), heads.queries * heads.dim)
    norms = [Norm(torch.rand(heads.dim) + 1, 1e-6) for _ in range(2 * (heads.dim < 32))]
    program = kernels.program()
    attention = Attention(heads, batch, kv[:, 0], rotation if causal else None, *norms)
    program.attention(qkv, attention, out)

    results = [[] for _ in LENGTHS]
    for start, end in itertools.pairwise([0, *cuts, max(LENGTHS)]):
        live = [i for i, length in enumerate(LENGTHS) if length > start]
        rows = batch.fill(
            Segment(start, min(end, LENGTHS[i]), tables[i], None if causal else SEEN[i])
            for i in live
        )
        qkv[:rows] = torch.cat([inputs[i][start:end] for i in live])
        rotation[:rows] = rotations[batch.positions[:rows].tolist()]
        if window:
            batch.skipped[:rows] = window.first_visible(batch.positions[:rows])
            for span, entries in batch.sequences:  # These blocks have been freed.
                batch.block_tables[entries][: batch.skipped[span.start] // 16] = tables[0][-1]
        program.run(rows)
        for i, (span, _) in zip(live, batch.sequences, strict=True):
            results[i].append(out[span].clone())
    return torch.cat([part for parts in results for part in parts])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_matches_torch(open_native, heads, causal):
    expected = attend(EagerKernels(1), heads, causal)
    torch.testing.assert_close(attend(open_native(), heads, causal), expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_bfloat16_kv_stays_close_to_torch(open_native, heads, causal):
    expected = attend(EagerKernels(1), heads, causal)
    error = (attend(open_native("bfloat16"), heads, causal) - expected).norm() / expected.norm()
    assert 1e-4 < error < 0.015


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_a_query_has_the_same_bits_decoded_or_prefilled(open_native, heads, precision):
    whole = attend(open_native(precision), heads, True)
    assert torch.equal(attend(open_native(precision, 1), heads, True, range(1, 301)), whole)
    assert torch.equal(attend(open_native(precision), heads, True, [5, 16, 127, 130, 257]), whole)


@pytest.mark.parametrize(
    "window", [AttentionWindow(41), AttentionWindow(96, chunked=True)], ids=str
)
def test_a_window_matches_torch_and_has_the_same_bits_in_any_chunks(open_native, window):
    heads, cuts = HEADS[0], [5, 16, 127, 130, 257]
    expected = attend(EagerKernels(1), heads, True, cuts, window)
    assert not torch.allclose(expected, attend(EagerKernels(1), heads, True), atol=0.1)
    for precision, tolerance in (("float32", 1e-5), ("bfloat16", 0.015)):
        whole = attend(open_native(precision), heads, True, (), window)
        assert (whole - expected).norm() / expected.norm() < tolerance
        assert torch.equal(
            attend(open_native(precision, 1), heads, True, range(1, 301), window), whole
        )
        assert torch.equal(attend(open_native(precision), heads, True, cuts, window), whole)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_a_tower_in_int16_keeps_three_digits(open_native, heads, causal):
    expected = attend(EagerKernels(1), heads, causal)
    error = attend(open_native("int16", for_tower=True), heads, causal) - expected
    assert error.norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("window", [None, AttentionWindow(41)], ids=str)
def test_a_tower_in_int16_has_the_same_bits_in_any_chunks(open_native, window):
    kernels = open_native("int16", for_tower=True)
    whole = attend(kernels, HEADS[0], True, (), window)
    for cuts in (range(1, 301), [5, 16, 127, 130, 257]):
        assert torch.equal(attend(kernels, HEADS[0], True, cuts, window), whole)


def test_sums_over_many_equal_keys_do_not_overflow(open_native):
    """Equal weights on values that are all at their peak make the largest sums in int16."""
    kernels = open_native("int16", for_tower=True)
    batch = PagedBatch(600, 38)
    batch.fill([Segment(0, 600, range(38), range(600))])
    attention = Attention(Heads(1, 1, 64), batch, allocate_kv(kernels, 38, 1, 1, 64)[:, 0])
    out = torch.zeros(600, 64)
    program = kernels.program()
    program.attention(torch.full((600, 3 * 64), -3.0), attention, out)
    program.run(600)
    torch.testing.assert_close(out, torch.full_like(out, -3.0), atol=0, rtol=1e-3)
