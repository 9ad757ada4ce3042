"""Finds where speech starts and stops in streamed sound, by its power over the background's."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from triptych.services.media.audio import STEP_SECONDS

# A step's power is measured in this band, which has most of a voice and little of a hum or a hiss.
LOWEST_HERTZ = 250
HIGHEST_HERTZ = 3500
# The thresholds 0 and 1 stand for these powers, in decibels relative to full scale.
LOWEST_DECIBELS = -80
HIGHEST_DECIBELS = -20
# The background's power is the least mean of so many steps in a row, among so many recent steps.
MEAN_STEPS = 5
BACKGROUND_STEPS = 150
SPEECH_FACTOR = 6  # Speech has this many times the background's power.
ONSET_STEPS = 4  # Sound that is shorter is a click.
HELD_STEPS = 1000  # Of the sound that is in no turn, the last 20 s are kept.


@dataclass(frozen=True)
class TurnOptions:
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500


@dataclass(frozen=True)
class SpeechStarted:
    seconds: float  # The start of the turn's sound, with its padding.


@dataclass(frozen=True)
class SpeechStopped:
    seconds: float  # The end of the turn's sound, with its silence.


class TurnDetector:
    """Cuts a stream of 16-bit PCM into turns. It does no I/O, and `options` may change."""

    def __init__(self, rate: int, options: TurnOptions, start_seconds: float = 0) -> None:
        self.options = options
        self._rate = rate
        self._step_samples = round(rate * STEP_SECONDS)
        self._seconds = start_seconds  # The time at which `_rest` starts.
        self._rest = b""  # Less than a step.
        self._held: deque[bytes] = deque(maxlen=HELD_STEPS)
        self._powers: deque[float] = deque(maxlen=BACKGROUND_STEPS)
        self._means: deque[float] = deque(maxlen=BACKGROUND_STEPS)
        self._is_speaking = False
        self._quiet_steps = 0

    def add(self, pcm: bytes) -> Iterator[SpeechStarted | bytes | SpeechStopped]:
        """Yields each turn's start, its sound in pieces, and its stop."""
        data = self._rest + pcm
        size = 2 * self._step_samples
        end = len(data) - len(data) % size
        self._rest = data[end:]
        for index, power in enumerate(self._step_powers(data[:end])):
            step = data[index * size : (index + 1) * size]
            self._seconds += self._step_samples / self._rate
            self._note(power)
            if self._is_speaking:
                yield step
                self._quiet_steps = 0 if power > self._speech_power() else self._quiet_steps + 1
                if self._quiet_steps >= max(1, _steps(self.options.silence_duration_ms)):
                    self._is_speaking = False
                    yield SpeechStopped(self._seconds)
            else:
                self._held.append(step)
                yield from self._start_if_speaking()

    def flush(self) -> bytes:
        """Ends any turn without a stop, and returns the recent sound that has not been yielded."""
        pcm = b"".join(self._held) + self._rest
        self._seconds += len(self._rest) / 2 / self._rate
        self._held.clear()
        self._rest = b""
        self._is_speaking = False
        return pcm

    def _step_powers(self, pcm: bytes) -> list[float]:
        """Returns each step's power in the band, as a share of full scale."""
        size = self._step_samples
        steps = np.frombuffer(pcm, "<i2").reshape(-1, size) / 2**15
        taper = np.hanning(size)
        band = slice(round(LOWEST_HERTZ * STEP_SECONDS), round(HIGHEST_HERTZ * STEP_SECONDS))
        spectra = np.abs(np.fft.rfft(steps * taper)[:, band]) ** 2
        return list(map(float, 2 * spectra.sum(1) / (size * (taper**2).sum())))

    def _note(self, power: float) -> None:
        self._powers.append(power)
        if len(self._powers) >= MEAN_STEPS:
            latest = [self._powers[-back] for back in range(1, MEAN_STEPS + 1)]
            self._means.append(sum(latest) / MEAN_STEPS)

    def _speech_power(self) -> float:
        """Returns the power above which a step is speech."""
        decibels = LOWEST_DECIBELS + self.options.threshold * (HIGHEST_DECIBELS - LOWEST_DECIBELS)
        background = min(self._means, default=np.inf)
        return float(max(10 ** (decibels / 10), SPEECH_FACTOR * background))

    def _start_if_speaking(self) -> Iterator[SpeechStarted | bytes]:
        # A stream may begin amid speech, which shows only once a pause gives the background.
        # So its first steps are all judged again each time.
        is_early = len(self._powers) < BACKGROUND_STEPS
        count = min(len(self._held), len(self._powers) if is_early else ONSET_STEPS)
        least = self._speech_power()
        loud_steps = 0
        for back in range(count, 0, -1):
            loud_steps = loud_steps + 1 if self._powers[-back] > least else 0
            if loud_steps == ONSET_STEPS:
                length = back - 1 + ONSET_STEPS + _steps(self.options.prefix_padding_ms)
                steps = list(self._held)[-length:]
                self._held.clear()
                self._is_speaking = True
                self._quiet_steps = 0
                yield SpeechStarted(self._seconds - len(steps) * self._step_samples / self._rate)
                yield b"".join(steps)
                return


def _steps(milliseconds: int) -> int:
    return round(milliseconds / 1000 / STEP_SECONDS)
