"""Tells silence and steady noise, in which Whisper invents words, from sound that may be speech.

A syllable makes the power at some pitch swell and fall again, and a fan or a hum does not. The test
ignores how loud the sound is, and weighs all pitches alike, so speech shows wherever the noise
leaves a gap.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from triptych.services.media.audio import Samples

MIN_SECONDS = 1.0  # Anything shorter could be one held vowel.
FRAME_SECONDS = 0.032  # Frames of the spectrum overlap by half.
LOWEST_HERTZ = 100
HIGHEST_HERTZ = 3700
# A swell lasts so many frames, and is compared with so many on each side of it.
SWELL_FRAMES = 12
SIDE_FRAMES = 36
# For a band of so many bins, the factor by which steady noise does not swell. A narrow band finds
# one harmonic of a voice, and a wide one finds a weaker swell.
SWELL_FACTORS = {3: 3.0, 12: 1.85, 48: 1.38}
# A click is a frame with this multiple of the median power of so many frames around it.
CLICK_FACTOR = 2.0
CLICK_FRAMES = 9
ROUNDING_LEVEL = 0.3  # Rounding to 16 bits makes noise of this amplitude.
# Whisper mishears sound that peaks below the first level, 36 dB under full scale.
QUIET_PEAK = 512
NORMAL_PEAK = 8192


def is_steady(samples: Samples, rate: int) -> bool:
    """Whether there is only silence, clicks, or noise whose level drifts or changes in steps."""
    if len(samples) < MIN_SECONDS * rate:
        return bool((samples == samples[:1]).all())
    size = round(rate * FRAME_SECONDS)
    taper = np.hanning(size)
    frames = sliding_window_view(samples, size)[:: size // 2] * taper
    bins = slice(round(LOWEST_HERTZ * FRAME_SECONDS), round(HIGHEST_HERTZ * FRAME_SECONDS))
    power = np.abs(np.fft.rfft(frames)[:, bins]) ** 2  # [frames, bins]
    power += ROUNDING_LEVEL**2 * (taper**2).sum()
    power = _without_clicks(power)
    power /= power.mean(0)
    for width, factor in SWELL_FACTORS.items():
        bands = _running_mean(power.T, width).T
        padded = np.pad(bands, ((SIDE_FRAMES, SIDE_FRAMES), (0, 0)), "median")
        sides = _running_mean(padded, SIDE_FRAMES)
        apart = SIDE_FRAMES + SWELL_FRAMES  # From the start of one side to that of the other.
        louder_side = np.maximum(sides[:-apart], sides[apart:])
        if (_running_mean(bands, SWELL_FRAMES) > factor * louder_side).any():
            return False
    return True


def _without_clicks(power: NDArray[np.float64]) -> NDArray[np.float64]:
    levels = (power / power.mean(0)).mean(1)
    around = sliding_window_view(np.pad(levels, CLICK_FRAMES // 2, "median"), CLICK_FRAMES)
    return np.asarray(power[levels < CLICK_FACTOR * np.median(around, axis=1)])


def _running_mean(rows: NDArray[np.float64], length: int) -> NDArray[np.float64]:
    sums = np.pad(rows, ((1, 0), (0, 0))).cumsum(0)
    return np.asarray((sums[length:] - sums[:-length]) / length)


def amplify_if_quiet(samples: Samples) -> Samples:
    peak = max(1, int(samples.max()), -int(samples.min()))
    return samples * np.int16(NORMAL_PEAK // peak) if peak < QUIET_PEAK else samples
