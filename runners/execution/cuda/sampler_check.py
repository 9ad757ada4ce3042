"""Holds the GPU's sampler to the host's before a replica relies on it."""

import numpy as np
import torch

from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.execution.cuda.sampler import Sampler
from triptych.runners.execution.sampling import sample_next
from triptych.runners.interface.request import SamplingParams, ScheduledSequence

CASES = [
    SamplingParams(repetition_penalty=9, frequency_penalty=1, logit_bias={1: 3}),
    SamplingParams(1.5, top_p=0.9, seed=1),
    SamplingParams(2.0, top_k=8, min_p=0.01, seed=2),
]
LIKELY_TOKENS = 16  # So few that no draw is close enough to an edge for rounding to matter.

_passed: set[tuple[torch.device, torch.dtype, int]] = set()


def check_sampler(kernels: GpuKernels, vocab_size: int) -> str | None:
    """Samples a few rows on the device and on the host, and returns what went wrong, if anything.
    This also compiles the kernel for the size of vocabulary."""
    if (key := (kernels.device, kernels.dtype, vocab_size)) in _passed:
        return None
    numbers, logits = np.random.default_rng(0), np.full((len(CASES), vocab_size), -900, np.float32)
    likely = numbers.integers(vocab_size, size=LIKELY_TOKENS)
    logits[:, likely] = numbers.integers(-16, 16, (len(CASES), LIKELY_TOKENS)) / 4  # Exact.
    history = [int(logits[0].argmax()), *likely[:4].tolist()]
    seqs = [
        ScheduledSequence(n, len(history) - 1, history[-1:], [], params, history)
        for n, params in enumerate(CASES)
    ]
    try:
        on_device = kernels.upload(torch.from_numpy(logits)).to(kernels.dtype)
        output = Sampler(kernels, len(seqs), vocab_size).sample(seqs, on_device)
        ours = list(output.values()) if output else []
    except torch.AcceleratorError:
        raise
    except Exception as error:  # Triton's compiler raises many kinds.
        return f"{type(error).__name__}: {error}"
    if ours != list(map(sample_next, seqs, logits)):
        return "its tokens differ from the host's"
    _passed.add(key)
    return None
