"""Reading the recordings that people really send."""

import io

import av
import numpy as np
import pytest

from support.recordings import RATE, recording
from triptych.services.config.settings import Limits
from triptych.services.media.audio import read_windows
from triptych.services.media.errors import MediaError

TONE = (9000 * np.sin(np.arange(2 * RATE) * 2 * np.pi * 440 / RATE)).astype(np.int16)


def read(file):
    return np.concatenate(list(read_windows(file, RATE, 30 * RATE, Limits())))


def assert_tone(samples, seconds):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.35)
    assert np.abs(np.fft.rfft(samples[:RATE])).argmax() == pytest.approx(440, abs=2)


@pytest.mark.parametrize(
    ("kind", "codec", "rate"),
    [
        ("mpeg", "mp2", 44_100),
        ("asf", "wmav2", 44_100),
        ("3gp", "aac", 16_000),
        ("flv", "libmp3lame", 44_100),
        ("au", "pcm_mulaw", 8_000),
        ("ac3", "ac3", 48_000),
        ("wv", "wavpack", 16_000),
    ],
)
def test_older_containers_are_read(kind, codec, rate):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        stream.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(TONE[None], "s16", "mono")
        frame.rate = RATE
        container.mux([*stream.encode(frame), *stream.encode()])
    assert_tone(read(file.getvalue()), 2)


def test_a_phones_amr_is_read():
    """A file of RFC 4867 has a magic line and then frames of 20 ms: here at 12.2 kbit/s."""
    assert len(read(b"#!AMR\n" + (b"\x3c" + bytes(range(31))) * 100)) == 2 * RATE


def two_channels(left, right):
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", RATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([left, right]), "s16p", "stereo")
        frame.rate = RATE
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(("right", "gain"), [(1, 1), (0, 0.5), (-1, 1), (-0.6, 0.8)])
def test_an_inverted_channel_does_not_cancel_the_other(right, gain):
    samples = read(two_channels(TONE, (right * TONE).astype(np.int16)))
    assert samples == pytest.approx(gain * TONE, abs=2)


@pytest.mark.parametrize("kind", ["matroska", "mov"])
def test_sound_keeps_its_place_on_the_files_clock(kind):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16)
        sound = container.add_stream("flac" if kind == "matroska" else "alac", RATE, layout="mono")
        for second in range(12):
            frame = av.VideoFrame(16, 16, "yuv420p")
            frame.pts = second
            container.mux(video.encode(frame))
        frame = av.AudioFrame.from_ndarray(np.tile(TONE, 3)[None], "s16", "mono")
        frame.rate, frame.pts = RATE, 5 * RATE
        packets = [*sound.encode(frame), *sound.encode()]
        container.mux([p for p in packets if not 7 <= p.pts * p.time_base < 9 and p.size])
    samples = read(file.getvalue())
    heard = [bool(samples[int((second + 0.5) * RATE) :][:99].any()) for second in range(11)]
    assert heard == [second in (5, 6, 9, 10) for second in range(11)]


@pytest.mark.parametrize("kind", ["flac", "mp3", "webm"])
def test_a_recording_that_has_lost_much_of_its_length_is_refused(kind):
    file = recording(np.tile(TONE, 10), kind)
    assert_tone(read(file), 20)
    with pytest.raises(MediaError, match=r"it has \d+\.\d s of the 20\.\d s that its header"):
        read(file[: len(file) // 2])


def test_two_joined_recordings_are_both_read():
    assert_tone(read(recording(TONE, "mp3") + recording(TONE, "mp3", 44_100, "stereo")), 4)


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_damaged_packets_are_skipped_unless_they_are_most(share):
    file = bytearray(recording(np.tile(TONE, 3), "ipod"))
    with av.open(io.BytesIO(file)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    for at, size in packets[-int(share * len(packets)) :]:
        file[at : at + size] = b"\x5a" * size
    if share < 0.5:
        assert_tone(read(bytes(file)), 5.5)
    else:
        with pytest.raises(
            MediaError, match=r"^the audio is damaged: most of it cannot be decoded$"
        ):
            read(bytes(file))
