import random

import pytest
import torch

from triptych.runners.execution.sampling import BadLogitsError, sample_next
from triptych.runners.interface.request import SamplingParams, ScheduledSequence

SIZE = 64
CHOICES = {
    "temperature": [0, 0.7, 2],
    "top_k": [0, 1, 9, 999],
    "top_p": [1, 0.6],
    "min_p": [0, 0.1],
    "top_logprobs": [None, 0, 3],
    "presence_penalty": [0, 1.5],
    "frequency_penalty": [0, -0.4],
    "repetition_penalty": [1, 1.6],
    "logit_bias": [{}, {3: 4.0, 9: -100}],
    "banned_token_ids": [(), range(20)],
}


class EvenTokens:
    def token_bitmask(self, history):
        return b"\x55" * (SIZE // 8)


@pytest.fixture
def sampler(gpu):
    from triptych.runners.backends.cuda.kernels import GpuKernels
    from triptych.runners.execution.cuda.sampler import Sampler

    return Sampler(GpuKernels(gpu, "float32"), 8, SIZE)


def test_it_samples_what_the_host_samples_as_sequences_come_and_go(gpu, sampler):
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    histories = [chance.choices(range(SIZE), k=6) for _ in range(40)]
    all_params = [
        SamplingParams(
            seed=n,
            answer_start=6,
            banned_until=9,
            **{k: chance.choice(v) for k, v in CHOICES.items()},
        )
        for n in range(40)
    ]
    for step in range(100):
        seqs = []
        for n in chance.sample(range(step // 4, step // 4 + 12), 8):
            own, matcher = histories[n], None if n % 5 else EvenTokens()
            seqs.append(
                ScheduledSequence(n, len(own) - 1, own[-1:], [], all_params[n], own, matcher)
            )
        logits = torch.randn(8, SIZE, generator=generator) * 2
        results = sampler.sample(seqs, logits.to(gpu.device))
        for seq, row in zip(seqs, logits.numpy(), strict=True):
            ours, host = results[seq.sequence_id], sample_next(seq, row)
            assert (ours.id, list(ours.top_ids)) == (host.id, list(host.top_ids))
            assert ours.logprob == pytest.approx(host.logprob, abs=1e-4)
            histories[seq.sequence_id].append(ours.id)


def test_logits_that_are_not_finite_fail_their_row_alone(gpu, sampler):
    logits = torch.eye(SIZE)[:2] * 99
    logits[0, 5] = torch.nan
    seqs = [ScheduledSequence(n, 0, [0], [], SamplingParams(1.0, top_p=0.5), [0]) for n in range(2)]
    results = sampler.sample(seqs, logits.to(gpu.device))
    assert isinstance(results[0], BadLogitsError)
    assert results[1].id == 1
