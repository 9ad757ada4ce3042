"""Reads sound as mono 16-bit samples, a little at a time, and finds where to cut it."""

from collections.abc import Iterator

import av
import numpy as np
from numpy.typing import NDArray

from triptych.services.config.settings import Limits
from triptych.services.gateway.media.containers import open_container
from triptych.services.gateway.request.errors import MediaError

Samples = NDArray[np.int16]

NO_SAMPLES: Samples = np.zeros(0, np.int16)
STEP_SECONDS = 0.02
# Audio below this loudness, about 60 dB under full scale, is silence, where Whisper invents words.
SILENCE_LEVEL = 30
# A window is cut in this last share of its length, amid this many quiet steps.
CUT_SHARE, CUT_STEPS = 0.25, 10
# A pause lasts this many steps, and stays below this share of the loudest step.
PAUSE_STEPS, PAUSE_SHARE = 30, 0.05


class Resampler:
    """Converts audio to mono at one rate. Input may change rate or layout, as joined files do."""

    def __init__(self, rate: int) -> None:
        self._rate, self._input_format = rate, ("", "", 0)
        self._resampler: av.AudioResampler | None = None

    def add(self, frame: av.AudioFrame) -> Samples:
        rest, frame.pts = NO_SAMPLES, None
        if (kind := (frame.format.name, frame.layout.name, frame.rate)) != self._input_format:
            rest, self._input_format = self.finish(), kind
        self._resampler = self._resampler or av.AudioResampler("s16", "mono", self._rate)
        return _joined(rest, self._resampler.resample(frame))

    def add_pcm(self, data: bytes, rate: int) -> Samples:
        if not data:
            return NO_SAMPLES
        frame = av.AudioFrame.from_ndarray(np.frombuffer(data, "<i2")[None], "s16", "mono")
        frame.rate = rate
        return self.add(frame)

    def finish(self) -> Samples:
        resampler, self._resampler = self._resampler, None
        return _joined(NO_SAMPLES, resampler.resample(None) if resampler else [])


def _joined(first: Samples, frames: list[av.AudioFrame]) -> Samples:
    return np.concatenate([first, *(frame.to_ndarray()[0] for frame in frames)])


def read_windows(file: bytes, rate: int, length: int, limits: Limits) -> Iterator[Samples]:
    """Yields all of a file, in windows of up to this length. Raises MediaError."""
    too_long = MediaError(f"the audio lasts over {limits.media_seconds:g} s (limits.media_seconds)")
    resampler, pieces, held, total = Resampler(rate), [NO_SAMPLES], 0, 0
    with open_container(file, "audio") as container:
        if (container.duration or 0) / av.time_base > limits.media_seconds:
            raise too_long
        for frame in container.decode(audio=0):
            pieces.append(samples := resampler.add(frame))
            held, total = held + len(samples), total + len(samples)
            if total > limits.media_seconds * rate:
                raise too_long
            while held > length:
                cut = quietest_cut((samples := np.concatenate(pieces))[:length], rate)
                yield samples[:cut]
                pieces, held = [samples[cut:]], held - cut
        rest = np.concatenate([*pieces, resampler.finish()])
    if not total + len(rest):
        raise MediaError("the audio is truncated or damaged: it has no samples")
    yield from (rest[start : start + length] for start in range(0, len(rest), length))


def _loudness(samples: Samples, rate: int) -> NDArray[np.float32]:
    step = round(rate * STEP_SECONDS)
    steps = np.pad(samples, (0, -len(samples) % step)).reshape(-1, step).astype(np.float32)
    return np.asarray(steps.std(axis=1))


def is_silent(samples: Samples, rate: int) -> bool:
    return bool(_loudness(samples, rate).max(initial=0) < SILENCE_LEVEL)


def quietest_cut(window: Samples, rate: int) -> int:
    """Returns the quietest sample at which to cut a window, and the latest among equals."""
    smoothed = np.convolve(_loudness(window, rate), np.ones(CUT_STEPS), "valid")
    last = smoothed[::-1][: max(1, int(len(smoothed) * CUT_SHARE))]
    return round((len(smoothed) - 1 - int(last.argmin()) + CUT_STEPS // 2) * STEP_SECONDS * rate)


def first_pause(samples: Samples, rate: int) -> int | None:
    """Returns the sample in the middle of the first pause that follows sound, if there is one."""
    loudness = _loudness(samples, rate)
    loud = np.flatnonzero(loudness >= max(SILENCE_LEVEL, PAUSE_SHARE * loudness.max(initial=0)))
    pauses = loud[np.diff(loud, append=len(loudness)) > PAUSE_STEPS]
    return round((int(pauses[0]) + PAUSE_STEPS // 2) * STEP_SECONDS * rate) if len(pauses) else None
