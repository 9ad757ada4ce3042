"""Telling speech from silence and noise."""

import numpy as np
import pytest

from support.recordings import RATE, spoken
from triptych.services.gateway.media.speech import amplify_if_quiet, is_steady


def noise(slope, seconds, level):
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=seconds * RATE))
    samples = np.fft.irfft(spectrum / np.maximum(np.arange(len(spectrum)), 30 * seconds) ** slope)
    return samples * (level / samples.std())


@pytest.mark.parametrize("level", [5, 2000])
@pytest.mark.parametrize("slope", [0, 0.5, 1], ids=["white", "pink", "brown"])
def test_noise_is_steady_but_not_with_a_word_10_db_under_it(slope, level):
    samples = noise(slope, 30, level)
    assert is_steady(samples.round().astype(np.int16), RATE)
    word = np.trim_zeros(spoken("Yes.", pause=0))
    for start in (0, 9 * RATE, len(samples) - len(word)):
        mixed = samples.copy()
        mixed[start : start + len(word)] += word * (level / word.std() / 10**0.5)
        assert not is_steady(mixed.round().astype(np.int16), RATE)


def test_noise_that_drifts_starts_or_ticks_is_steady():
    samples = noise(0.5, 10, 100)
    ticks = np.zeros(len(samples))
    ticks[RATE::RATE] = 20_000
    gain = np.linspace(0.7, 1.3, len(samples))
    for sound in (samples * gain, samples * (gain > 1), samples + ticks):
        assert is_steady(sound.astype(np.int16), RATE)


def test_a_short_sound_is_left_to_the_model_unless_it_is_constant():
    assert is_steady(np.full(100, 7, np.int16), RATE)
    assert not is_steady(noise(0, 1, 100)[:100].astype(np.int16), RATE)


def test_only_quiet_sound_is_amplified():
    assert amplify_if_quiet(np.array([1, -2], np.int16)).tolist() == [4096, -8192]
    assert amplify_if_quiet(np.array([1, -32768], np.int16)).tolist() == [1, -32768]
