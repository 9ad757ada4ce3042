"""Reads sound as mono 16-bit samples, a little at a time, and finds where to cut it."""

import functools
from collections.abc import Iterator
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from triptych.runners.interface.media import MediaMetadata
from triptych.services.config.settings import Limits
from triptych.services.media.containers import check_length, decode_frames, open_container
from triptych.services.media.errors import MediaError

Samples = NDArray[np.int16]

NO_SAMPLES: Samples = np.zeros(0, np.int16)
STEP_SECONDS = 0.02
MIN_CHAT_SECONDS = 0.1  # Less would give a model no token.
MAX_JITTER_SECONDS = 0.1  # A frame may be this far from the end of the last, and still follow it.
MAX_BROADCAST_GAP_SECONDS = 10  # As in FFmpeg's own command.
# A channel is inverted if the channels' difference has this many times the power of their sum.
INVERTED_RATIO = 4
POWER_DECAY = 0.95  # For each frame, which lasts about 20 ms.
# A window is cut in this last share of its length, amid this many quiet steps.
CUT_SHARE = 0.25
CUT_STEPS = 10
# A pause lasts this many steps, and stays below this share of the loudest step.
PAUSE_STEPS = 30
PAUSE_SHARE = 0.05


class Resampler:
    """Converts audio to mono at one rate. Input may change rate or layout, as joined files do."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._input_format = ("", "", 0)
        self._resampler: av.AudioResampler | None = None
        # The recent power of the two channels' sum, and of their difference.
        self._sum_power = self._difference_power = 0.0

    def add(self, frame: av.AudioFrame) -> Samples:
        rest = NO_SAMPLES
        frame.pts = None
        if (kind := (frame.format.name, frame.layout.name, frame.rate)) != self._input_format:
            rest = self.finish()
            self._input_format = kind
        if not self._resampler:
            layout = "mono" if frame.layout.nb_channels == 1 else "stereo"
            self._resampler = av.AudioResampler("s16p", layout, self._rate)
        return np.concatenate([rest, *map(self._to_mono, self._resampler.resample(frame))])

    def _to_mono(self, frame: av.AudioFrame) -> Samples:
        """Averages two channels. One that was wired inverted would cancel the other, so it is
        inverted again."""
        channels = frame.to_ndarray()
        if len(channels) == 1:
            return np.asarray(channels[0], np.int16)
        left, right = channels.astype(np.float32) / 2
        total = left + right
        difference = left - right
        self._sum_power = POWER_DECAY * self._sum_power + float(total @ total)
        self._difference_power = POWER_DECAY * self._difference_power + float(
            difference @ difference
        )
        is_inverted = self._difference_power > INVERTED_RATIO * self._sum_power
        return np.asarray(difference if is_inverted else total, np.int16)

    def add_pcm(self, data: bytes, rate: int) -> Samples:
        if not data:
            return NO_SAMPLES
        frame = av.AudioFrame.from_ndarray(np.frombuffer(data, "<i2")[None], "s16", "mono")
        frame.rate = rate
        return self.add(frame)

    def finish(self) -> Samples:
        resampler = self._resampler
        self._resampler = None
        frames = resampler.resample(None) if resampler else []
        return np.concatenate([NO_SAMPLES, *map(self._to_mono, frames)])


def decode_g711(data: bytes, codec: str) -> bytes:
    """Returns 16-bit PCM. The codec is FFmpeg's pcm_mulaw or pcm_alaw."""
    return _g711_samples(codec)[np.frombuffer(data, np.uint8)].tobytes()


@functools.cache
def _g711_samples(codec: str) -> Samples:
    """Returns the sample that each byte stands for."""
    decoder = cast(av.AudioCodecContext, av.CodecContext.create(codec, "r"))
    decoder.sample_rate = 8000
    decoder.layout = "mono"
    [frame] = decoder.decode(av.Packet(bytes(range(256))))
    return np.array(frame.to_ndarray()[0], "<i2")


def stated_seconds(file: bytes, limits: Limits) -> float:
    """Checks a file without decoding it, and returns its header's length, which may be wrong."""
    with open_container(file, "audio") as container:
        seconds = (container.duration or 0) / av.time_base
        if seconds > limits.media_seconds:
            raise _too_long(limits)
        check_length(container, "audio")
    return seconds


def _too_long(limits: Limits) -> MediaError:
    return MediaError(f"the audio lasts over {limits.media_seconds:g} s (limits.media_seconds)")


def read_windows(file: bytes, rate: int, length: int, limits: Limits) -> Iterator[Samples]:
    """Yields all of a file, in windows of up to this length. Raises MediaError."""
    stated_seconds(file, limits)
    pieces = [NO_SAMPLES]
    held = 0
    total = 0
    with open_container(file, "audio") as container:
        for samples in _samples_on_clock(container, rate):
            pieces.append(samples)
            held += len(samples)
            total += len(samples)
            if total > limits.media_seconds * rate:
                raise _too_long(limits)
            while held > length:
                samples = np.concatenate(pieces)
                cut = quietest_cut(samples[:length], rate)
                yield samples[:cut]
                pieces = [samples[cut:]]
                held -= cut
    if not total:
        raise MediaError("the audio is truncated or damaged: it has no samples")
    if held:
        yield np.concatenate(pieces)


def _samples_on_clock(container: InputContainer, rate: int) -> Iterator[Samples]:
    """Yields a file's sound, with silence before a late start and in each gap or damaged part."""
    resampler = Resampler(rate)
    may_jump = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
    clock = (container.start_time or 0) / av.time_base  # The time of the next sample.
    for frame in decode_frames(container, container.streams.audio[0]):
        gap = 0.0 if frame.time is None else frame.time - clock
        if abs(gap) > MAX_JITTER_SECONDS:
            clock += gap
            # A clock that goes back, or jumps in a broadcast, has only been set anew.
            missing = 0 if may_jump and gap > MAX_BROADCAST_GAP_SECONDS else round(gap * rate)
            for start in range(0, missing, rate):
                yield np.zeros(min(rate, missing - start), np.int16)
        clock += frame.samples / frame.rate
        yield resampler.add(frame)
    yield resampler.finish()


def check_sound(metadata: MediaMetadata, rate: int, limits: Limits) -> None:
    if not MIN_CHAT_SECONDS <= (seconds := metadata.frames / rate) <= limits.media_seconds:
        allowed = f"{MIN_CHAT_SECONDS:g} to {limits.media_seconds:g} s (limits.media_seconds)"
        raise MediaError(f"the audio lasts {seconds:g} s, and may last {allowed}")


def _loudness(samples: Samples, rate: int) -> NDArray[np.float32]:
    step = round(rate * STEP_SECONDS)
    steps = np.pad(samples, (0, -len(samples) % step)).reshape(-1, step).astype(np.float32)
    return np.asarray(steps.std(axis=1))


def quietest_cut(window: Samples, rate: int) -> int:
    """Returns the quietest sample at which to cut a window, and the latest among equals."""
    smoothed = np.convolve(_loudness(window, rate), np.ones(CUT_STEPS), "valid")
    last = smoothed[::-1][: max(1, int(len(smoothed) * CUT_SHARE))]
    return round((len(smoothed) - 1 - int(last.argmin()) + CUT_STEPS // 2) * STEP_SECONDS * rate)


def first_pause(samples: Samples, rate: int) -> int | None:
    """Returns the sample in the middle of the first pause that follows sound, if there is one."""
    loudness = _loudness(samples, rate)
    loud = np.flatnonzero(loudness > PAUSE_SHARE * loudness.max(initial=0))
    pauses = loud[np.diff(loud, append=len(loudness)) > PAUSE_STEPS]
    return round((int(pauses[0]) + PAUSE_STEPS // 2) * STEP_SECONDS * rate) if len(pauses) else None
