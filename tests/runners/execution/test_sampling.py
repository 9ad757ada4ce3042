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

from triptych.runners.execution.sampling import BadLogitsError, sample
from triptych.runners.interface.request import SamplingParams

LOGITS = np.random.default_rng(0).normal(0, 2, 30).astype(np.float32)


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
        return sample(logits, SamplingParams(answer_start=3, **penalties), 6, history).id

    assert [greedy(frequency_penalty=x) for x in (0.5, 1)] == [0, 2]
    assert [greedy(presence_penalty=x) for x in (1.5, 1.7)] == [0, 2]


def test_a_sample_depends_on_seed_and_position_alone():
    def tokens(seed):
        return [
            sample(LOGITS, SamplingParams(3.0, seed=seed), position).id for position in range(20)
        ]

    assert tokens(-5) == tokens(-5) != tokens(6)
    assert len(set(tokens(6))) > 5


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
    with pytest.raises(BadLogitsError):
        sample(np.array([0, np.nan], np.float32), SamplingParams(), 0)
