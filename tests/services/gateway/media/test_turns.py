"""Turn detection, on speech from espeak-ng."""

import warnings

import numpy as np
import pytest

from support.recordings import RATE, spoken
from triptych.services.gateway.media.turns import (
    HELD_STEPS,
    SpeechStarted,
    SpeechStopped,
    TurnDetector,
    TurnOptions,
)
from triptych.services.media.audio import decode_g711


@pytest.fixture(scope="module")
def sentence():
    return np.trim_zeros(spoken("The weather today will be cold in the north of the country"))


def quiet(seconds):
    return np.zeros(int(seconds * RATE), np.int16)


def noise(length, level, slope):
    """White noise for the slope 0, and a rumble for 1."""
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=length))
    samples = np.fft.irfft(spectrum / np.fft.rfftfreq(length, 1 / RATE).clip(100) ** slope, length)
    return samples * level / samples.std()


def turns_of(samples, cuts=(), **options):
    """Returns the start and end of each turn, and checks that its sound is just that."""
    pcm = samples.astype("<i2").tobytes()
    detector = TurnDetector(RATE, TurnOptions(**options))
    turns = []
    for first, last in zip([0, *cuts], [*cuts, len(pcm)], strict=True):
        for piece in detector.add(pcm[first:last]):
            if isinstance(piece, SpeechStarted):
                start = piece.seconds
                sound = b""
            elif isinstance(piece, SpeechStopped):
                assert sound == pcm[2 * round(start * RATE) : 2 * round(piece.seconds * RATE)]
                turns.append((start, piece.seconds))
            else:
                sound += piece
    return turns


@pytest.mark.parametrize(("level", "slope"), [(0, 0), (30, 0), (500, 0), (500, 1)])
def test_each_sentence_is_a_turn_with_its_padding(sentence, level, slope):
    samples = np.concatenate([quiet(4), sentence, quiet(2), sentence, quiet(2)])
    length = len(sentence) / RATE
    expected = [(3.7, 4.5 + length), (5.7 + length, 6.5 + 2 * length)]
    turns = turns_of(0.8 * samples + noise(len(samples), level, slope))
    np.testing.assert_allclose(turns, expected, atol=0.25)


@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_noise_and_clicks_are_no_turn(slope):
    samples = noise(60 * RATE, 1000, slope)
    samples[:: RATE // 2] = 30_000
    assert turns_of(samples) == []


def test_speech_from_the_first_sample_is_whole():
    word = spoken("Yes")
    word = word[np.flatnonzero(np.abs(word) > 3000)[0] :]
    [(start, _)] = turns_of(np.concatenate([word, quiet(1)]))
    assert start == pytest.approx(0)


def test_options(sentence):
    samples = np.concatenate([quiet(1), sentence, quiet(1), sentence // 30, quiet(2)])
    assert len(turns_of(samples)) == 2
    assert len(turns_of(samples, threshold=0.8)) == 1
    [(start, _)] = turns_of(samples, silence_duration_ms=1500, prefix_padding_ms=0)
    assert start == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_chunks_change_nothing(sentence, seed):
    samples = np.concatenate([sentence, quiet(1), sentence, quiet(1)])
    cuts = sorted(np.random.default_rng(seed).integers(0, 2 * len(samples), 300))
    assert turns_of(samples, cuts) == turns_of(samples)


def test_only_recent_silence_is_kept():
    detector = TurnDetector(RATE, TurnOptions())
    assert not list(detector.add(quiet(60).tobytes()))
    assert len(detector.flush()) == HELD_STEPS * 2 * RATE // 50


@pytest.mark.parametrize(("codec", "name"), [("pcm_mulaw", "ulaw2lin"), ("pcm_alaw", "alaw2lin")])
def test_g711_is_decoded_as_python_does(codec, name):
    with warnings.catch_warnings(action="ignore"):
        audioop = pytest.importorskip("audioop")
    data = bytes(range(256))
    assert decode_g711(data, codec) == getattr(audioop, name)(data, 2)
