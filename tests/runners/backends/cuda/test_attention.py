"""How a step's rows and keys are shared among the attention kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import gpu_libraries
from support.hardware import ON_GPU
from triptych.runners.backends.cuda import flash_attention
from triptych.runners.backends.cuda.attention import MIN_SPLIT_KEYS, KeySplits
from triptych.runners.backends.cuda.flash_attention import Mask
from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.backends.interface import Attention, Heads, allocate_kv
from triptych.runners.backends.paged_batch import PagedBatch, Segment
from triptych.runners.backends.paged_kv import split_pages
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.interface.request import AttentionWindow, blocks_for
from triptych.runners.layers.tower import varlen_segments


def split_counts(lengths, extra):
    visible = torch.tensor(lengths, dtype=torch.int32)
    tiles = torch.tensor([[row, 1] for row in range(len(lengths))], dtype=torch.int32)
    splits = KeySplits(tiles, SimpleNamespace(visible=visible, skipped=visible * 0), extra)
    counts = np.diff(splits.ends, prepend=0)
    assert splits.owners.bincount()[: len(lengths)].tolist() == counts.tolist()
    return counts


def test_one_long_context_takes_the_spare_programs():
    assert split_counts([100] * 63 + [100_000], 66).tolist() == [1] * 63 + [63]


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, 200_000), min_size=1, max_size=40), st.integers(1, 600))
def test_splits_are_even_and_fit_the_grid(lengths, extra):
    counts = split_counts(lengths, extra)
    assert counts.min() >= 1 and counts.sum() <= len(lengths) + extra
    assert (lengths / counts).max() <= max(MIN_SPLIT_KEYS, sum(lengths) / extra + 1)


def decoder(kernels, lengths, heads):
    """Returns a step of decoding for contexts of these lengths, all in the same random blocks."""
    generator, blocks = torch.Generator().manual_seed(0), blocks_for(max(lengths))
    pages = allocate_kv(kernels, blocks, 1, heads.kv, heads.dim)[:, 0]
    for half in split_pages(pages):
        half.copy_(torch.randn(half.shape, generator=generator))
    batch, program = PagedBatch(4, 4 * blocks), kernels.program()
    q, out = (kernels.buffer(4, heads.queries * heads.dim) for _ in range(2))
    program.attention(q, Attention(heads, batch, pages, stores=False), out)
    getattr(program, "capture", len)([4])
    q.copy_(3 * torch.randn(q.shape, generator=generator))

    def step(lengths):
        program.run(batch.fill(Segment(n - 1, n, list(range(blocks))) for n in lengths))
        return out[: len(lengths)].float().cpu().clone()

    return step


@pytest.mark.slow
def test_a_graph_merges_more_splits_than_a_band(gpu):
    gpu.processors, lengths = 8, [300, 4500, 7]
    both = GpuKernels(gpu, "float32"), EagerKernels(1)
    ours, expected = (decoder(kernels, lengths, Heads(2, 1, 16))(lengths) for kernels in both)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(ON_GPU, reason="it counts the double's calls")
def test_flashinfer_is_passed_over_when_one_context_would_hold_it_up(gpu, monkeypatch):
    gpu_libraries.install_extras(monkeypatch)
    gpu.processors, both = 3, (GpuKernels(gpu, "float16"), EagerKernels(1))
    ours, expected = (decoder(kernels, [60], Heads(1, 1, 64)) for kernels in both)
    for lengths, plans in ([20, 33, 32, 17], 1), ([2, 60, 2, 2], 0), ([60, 16], 1):
        gpu_libraries.calls.clear()
        torch.testing.assert_close(ours(lengths), expected(lengths), atol=1e-2, rtol=1e-2)
        assert gpu_libraries.calls["flashinfer"] == plans


def masks(segments, window=None, unit=None):
    batch = PagedBatch(4096, 4096)
    rows = batch.fill(segments)
    if window:
        batch.skipped[:rows] = window.first_visible(batch.positions[:rows])
    if unit:
        batch.visible[unit] = batch.visible[unit.stop - 1]
    calls, others = flash_attention.plan(batch, [s for s, _ in batch.sequences], EagerKernels(1))
    return [call._mask for call in calls], len(others)


def test_flash_attention_takes_towers_and_prompts_but_not_decoding():
    def causal(*spans):
        return [Segment(start, end, list(range(blocks_for(end)))) for start, end in spans]

    assert masks(varlen_segments([64, 4, 1, 64])) == ([Mask(False)], 0)
    assert masks(causal((90, 91), (500, 504), (0, 9), (64, 128))) == ([Mask(True)], 2)
    assert masks(causal((5000, 5020))) == ([], 1), "too few rows for so many keys"
    assert masks(causal((10, 50)), AttentionWindow(20)) == ([Mask(True, 19)], 0)
    assert masks(causal((10, 50)), AttentionWindow(32, chunked=True)) == ([], 1)
    assert masks(causal((33, 60)), AttentionWindow(32, chunked=True)) == ([Mask(True)], 0)
    assert masks(causal((0, 40)), unit=slice(5, 9)) == ([], 1)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [256, 512])
def test_wide_heads(gpu, dim):
    from triptych.runners.backends.cuda.choices import Kernel
    from triptych.runners.backends.cuda.self_check import find_failure

    assert find_failure(gpu, "bfloat16", Kernel.PAGED_ATTENTION, Heads(2, 1, dim)) is None
