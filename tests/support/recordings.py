"""Videos and recordings, in real formats."""

import io
import subprocess
from fractions import Fraction

import av
import numpy as np

from support.processes import program

RATE = 16_000
AUDIO_CODECS = {
    "wav": "pcm_s16le",
    "mp3": "libmp3lame",
    "flac": "flac",
    "ogg": "libopus",
    "ipod": "aac",  # M4A
    "webm": "libopus",
}


def clip(pictures, rate=4, times=None, kind="mov", codec="png", rotation=0, flips=None, **options):
    """By default without loss. `times` are in thousandths of a second."""
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate, options)
        (stream.width, stream.height), stream.pix_fmt = (
            pictures[0].size,
            "rgb24" if codec == "png" else "yuv420p",
        )
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or flips:
            stream.set_display_rotation(rotation, **flips or {})
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = (
                (times[index], Fraction(1, 1000)) if times else (index, Fraction(1, rate))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def recording(samples, kind="wav", rate=RATE, layout="mono"):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(AUDIO_CODECS[kind], rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.rate = RATE
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def spoken(*sentences, voice="en-us", pause=0.3):
    parts = []
    for sentence in sentences:
        command = [program("espeak-ng"), "--stdout", "-v", voice, "-s", "140", sentence]
        wav = subprocess.run(command, capture_output=True, check=True).stdout
        with av.open(io.BytesIO(wav)) as container:
            resampler = av.AudioResampler("s16", "mono", RATE)
            frames = [
                out for frame in container.decode(audio=0) for out in resampler.resample(frame)
            ]
        parts += [
            *(frame.to_ndarray()[0] for frame in frames),
            np.zeros(int(pause * RATE), np.int16),
        ]
    return np.concatenate(parts)
