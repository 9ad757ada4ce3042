import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from triptych.runners.backends.cpu.build import library_path
from triptych.runners.backends.cpu.kernels import NativeKernels
from triptych.runners.backends.cpu.library import FOLDER, usable_variants
from triptych.runners.execution.sampling import BadLogitsError, sample_batch, sample_next
from triptych.runners.execution.sampling_row import PlainRow
from triptych.runners.interface.sampling import SamplingParams

LOGITS = np.random.default_rng(0).normal(0, 2, 30).astype(np.float32)


def sample(logits, params, position):
    return sample_next(PlainRow(0, params, range(position)), logits)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 0.9), (2, 5, 1), (1.5, 8, 0.7), (1, 99, 1)],
)
def test_samples_follow_transformers_distribution(temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.from_numpy(LOGITS)[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 30)(None, scores))
    expected, params = scores[0].softmax(0), SamplingParams(temperature, top_k, top_p, seed=1)
    counts = Counter(sample(LOGITS, params, position).id for position in range(6000))
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 6000 - p) for token, p in enumerate(expected)) < 0.02


def test_min_p_keeps_the_tokens_that_transformers_keeps():
    kept = MinPLogitsWarper(0.2)(None, torch.from_numpy(LOGITS / 2)[None])[0].isfinite()
    sampled = {
        sample(LOGITS, SamplingParams(2.0, min_p=0.2), position).id for position in range(2000)
    }
    assert sampled == set(kept.nonzero().flatten().tolist())


def test_presence_and_frequency_count_only_the_answer():
    logits, history = np.array([3, 2.1, 1.4, 0], np.float32), [2, 2, 2, 0, 0, 1]

    def greedy(**penalties):
        return sample_next(
            PlainRow(0, SamplingParams(answer_start=3, **penalties), history), logits
        ).id

    assert [greedy(frequency_penalty=x) for x in (0.5, 1)] == [0, 2]
    assert [greedy(presence_penalty=x) for x in (1.5, 1.7)] == [0, 2]


def test_a_sample_depends_on_seed_and_position_alone():
    def tokens(seed):
        return [
            sample(LOGITS, SamplingParams(3.0, seed=seed), position).id for position in range(20)
        ]

    assert tokens(-5) == tokens(-5) != tokens(6)
    # A seed keeps its answer from one release to the next.
    assert tokens(6) == [22, 25, 27, 19, 25, 29, 23, 7, 14, 2, 9, 10, 1, 17, 21, 23, 6, 21, 11, 6]


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(0),
        SamplingParams(1e-30),
        SamplingParams(9, top_k=1),
        SamplingParams(9, top_p=1e-30),
    ],
)
def test_extremes_are_greedy(params):
    assert {sample(LOGITS, params, position).id for position in range(50)} == {LOGITS.argmax()}


def test_logprobs_are_those_before_temperature():
    expected = torch.from_numpy(LOGITS).log_softmax(0)
    token = sample(LOGITS, SamplingParams(5.0, top_logprobs=4), 0)
    assert token.logprob == pytest.approx(expected[token.id].item(), abs=1e-5)
    assert token.top_ids == expected.topk(4).indices.tolist()


def test_nan_is_an_error():
    result = sample(np.array([0, np.nan], np.float32), SamplingParams(), 0)
    assert isinstance(result, BadLogitsError)


class EvenTokens:
    def __init__(self, vocabulary):
        self.token_bitmask = lambda history: b"\x55" * -(-vocabulary // 8)


@pytest.fixture(params=usable_variants()[:-1])
def native(request):
    return NativeKernels(request.param, library_path(FOLDER, request.param), 2, "float32").sample


def random_sequence(rng, number, vocabulary):
    params = SamplingParams(
        temperature=rng.choice([0, 1e-5, 0.3, 0.7, 1, 2, 50]),
        top_k=rng.choice([0, 0, 0, 1, 40, 700, 2**32 - 1]),
        top_p=rng.choice([1, 1e-30, 0.5, 0.9, 0.999999]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        seed=number,
        top_logprobs=rng.choice([None, None, 0, 3]),
        repetition_penalty=rng.choice([1, 1, 1, 1.3]),
        banned_token_ids=[2],
        banned_until=rng.choice([0, 0, 99]),
    )
    matcher = EvenTokens(vocabulary) if rng.random() < 0.2 else None
    return PlainRow(number, params, [0, 1, 2, 1], matcher)


@pytest.mark.parametrize("vocabulary", [3, 30, 257, 5000, 49_153])
def test_a_native_batch_gives_numpys_tokens(native, vocabulary):
    rng, numbers = random.Random(vocabulary), np.random.default_rng(vocabulary)
    logits = numbers.normal(0, numbers.choice([0.3, 2, 9], (300, 1)), (300, vocabulary))
    logits[::3] = logits[::3].round(1)  # Equal logits, as narrow types give.
    logits = logits.astype(np.float32)
    seqs = [random_sequence(rng, number, vocabulary) for number in range(len(logits))]
    expected = {n: sample_next(seq, logits[n]) for n, seq in enumerate(seqs)}
    assert sample_batch(seqs, logits, None, native) == expected


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 17, 299])
def test_bad_logits_fail_their_row_of_a_batch_alone(native, bad, at):
    logits = np.zeros((3, 300), np.float32)
    logits[0, at] = logits[1, at] = bad
    logits[2, 7] = 1
    params = [SamplingParams(1.0), SamplingParams(logit_bias={1: 1}), SamplingParams()]
    seqs = [PlainRow(n, each, [0]) for n, each in enumerate(params)]
    output = sample_batch(seqs, logits, None, native)
    assert (type(output[0]), type(output[1]), output[2].id) == (BadLogitsError, BadLogitsError, 7)
