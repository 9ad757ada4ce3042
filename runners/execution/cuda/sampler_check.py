"""Compares the GPU's sampler with the host's before a replica relies on it."""

import numpy as np
import torch

from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.execution.cuda.sampler import Sampler
from triptych.runners.execution.sampling import sample_next
from triptych.runners.execution.sampling_row import PlainRow
from triptych.runners.interface.sampling import SamplingParams

CASES = [
    SamplingParams(repetition_penalty=9, frequency_penalty=1, logit_bias={1: 3}),
    SamplingParams(temperature=1.5, top_p=0.9, seed=1),
    SamplingParams(temperature=2.0, top_k=8, min_p=0.01, seed=2),
]
LIKELY_TOKENS = 16  # So few that no draw is close enough to an edge for rounding to matter.

_passed: set[tuple[torch.device, torch.dtype, int]] = set()


def check_sampler(kernels: GpuKernels, vocab_size: int) -> str | None:
    """Samples a few rows on the device and on the host, and returns what went wrong, if anything.
    This also compiles the kernel for the size of vocabulary."""
    key = (kernels.device, kernels.dtype, vocab_size)
    if key in _passed:
        return None
    numbers = np.random.default_rng(0)
    logits = np.full((len(CASES), vocab_size), -900, np.float32)
    likely = numbers.integers(vocab_size, size=LIKELY_TOKENS)
    logits[:, likely] = numbers.integers(-16, 16, (len(CASES), LIKELY_TOKENS)) / 4  # Exact.
    history = [int(logits[0].argmax()), *likely[:4].tolist()]
    rows = [PlainRow(index, params, history) for index, params in enumerate(CASES)]
    try:
        on_device = kernels.upload(torch.from_numpy(logits)).to(kernels.dtype)
        ours = list(Sampler(kernels, len(rows), vocab_size).sample(rows, on_device).values())
    except torch.AcceleratorError:
        raise
    except Exception as error:  # Triton's compiler raises many kinds.
        return f"{type(error).__name__}: {error}"
    if ours != list(map(sample_next, rows, logits)):
        return "its tokens differ from the host's"
    _passed.add(key)
    return None
