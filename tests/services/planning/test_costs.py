"""The cost model, on steps with a known law and on those of a real profile."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.profiles import sample_profile
from triptych.services.planning.costs import EncoderCosts, LmCosts
from triptych.services.runtime.step_times import MAX_CLASSES, StepSample, StepTimes

LIMITS = 1000, 256, 256, 32


def roofline(rows, sampled, decode_keys, prefill_keys):
    """As on a GPU: rows are free until their arithmetic outlasts the reading of the weights."""
    return max(0.006, 6e-5 * rows) + 2e-6 * sampled + 4e-8 * decode_keys + 1e-9 * prefill_keys


def random_step(rng):
    decodes, prefill = rng.choice([0, 1, 3, 10, 40, 200]), rng.choice([0, 0, 20, 300, 2000])
    context = rng.randrange(10, 4000)
    return max(1, decodes + prefill), decodes, decodes * context, prefill * context


def test_noisy_steps_give_the_law_back_for_other_steps():
    rng, times = random.Random(0), StepTimes()
    for size in (random_step(rng) for _ in range(3000)):
        times.add(size, roofline(*size) * rng.uniform(0.8, 1.2))
    costs = LmCosts.fit(times.samples(), *LIMITS)
    for size in (random_step(rng) for _ in range(200)):
        assert costs.seconds(*size) == pytest.approx(roofline(*size), rel=0.2)


def test_half_of_a_real_profile_predicts_the_other_half():
    samples = [StepSample(*step) for step in sample_profile().lm.steps]
    costs = LmCosts.fit(samples[::2], *LIMITS)
    assert np.median([abs(costs.seconds(*s.size) / s.seconds - 1) for s in samples[1::2]]) < 0.1


def test_rows_beyond_those_measured_keep_the_last_price():
    samples = [StepSample((rows, 1, 0, 0), 0.01 + rows / 1000, 9) for rows in (1, 3, 8, 16, 40)]
    assert LmCosts.fit(samples, *LIMITS).seconds(1000, 1, 0, 0) == pytest.approx(1.01, rel=0.05)


SIZES = st.tuples(st.integers(1, 4096), *[st.integers(0, 10**6)] * 3)


@given(st.lists(st.tuples(SIZES, st.floats(1e-5, 10), st.integers(1, 32)), min_size=1, max_size=9))
def test_whatever_was_measured_a_larger_step_never_costs_less(steps):
    costs = LmCosts.fit([StepSample(*step) for step in steps], *LIMITS)
    seconds = [costs.seconds(n, n, 100 * n, n) for n in (1, 2, 10, 100, 1000, 10_000)]
    assert all(0 <= before <= after * (1 + 1e-9) for before, after in itertools.pairwise(seconds))


def test_an_encoder_prices_its_batch_its_rows_and_their_attention():
    def law(rows):
        return 0.01 + sum(1e-4 * n + 1e-7 * n * n for n in rows)

    batches = [64], [256], [1024], [64] * 8, [256, 512]
    samples = [StepSample((len(b), sum(b), sum(n * n for n in b)), law(b), 1) for b in batches]
    assert EncoderCosts.fit(samples, 8).seconds([700, 30]) == pytest.approx(law([700, 30]))


def test_step_times_are_bounded_and_follow_a_change_of_speed():
    times = StepTimes()
    for size in itertools.product([1 << n for n in range(20)], repeat=2):
        times.add(size, 1)
    for seconds in [1] * 1000 + [3] * 200:
        times.add((5, 5), seconds)
    assert len(times.samples()) == MAX_CLASSES
    assert times.samples()[-1].seconds == pytest.approx(3, rel=0.01)
