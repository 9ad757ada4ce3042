"""Reads the frames of a video, one at a time and as a player would show them.

Frames are counted, since headers can be wrong. They are then numbered as if evenly spaced: frame i
is the one that shows at i / frames of the duration. A video that has a frame only when its picture
changes, as screen recordings do, counts as one of a constant rate.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from triptych.runners.interface.media import MediaMetadata, Modality, Pixels
from triptych.services.config.settings import Limits
from triptych.services.media.colours import frame_to_srgb
from triptych.services.media.containers import check_length, decode_frames, open_container
from triptych.services.media.errors import MediaError

MAX_FRAMES = 2_000_000  # A file may have this many frames, whose times are held in memory.
DEFAULT_FPS = 25
MAX_UNEVENNESS = 2.5  # A camera that drops a frame now and then still has a constant rate.


@dataclass(frozen=True)
class _FrameIndex:
    """The times of a video's frames, in ticks of the stream's time base."""

    times: list[int]
    keyframes: list[int]  # This is empty if the frames have no times of their own to seek by.
    length: float
    period: int  # Of a frame, at the rate that the stream states.

    @property
    def frames(self) -> int:
        """The number of frames, counted at the stated rate if some show far longer than that."""
        shown = np.diff([*self.times, self.times[0] + self.length])
        if shown.max() <= MAX_UNEVENNESS * max(1, min(self.period, np.median(shown))):
            return len(self.times)
        return min(MAX_FRAMES, max(len(self.times), round(self.length / self.period)))


def video_metadata(file: bytes, limits: Limits) -> MediaMetadata:
    """Measures a video, decoding only its first frame. Raises MediaError."""
    with open_container(file, "video") as container:
        check_length(container, "video")
    with open_container(file, "video") as container:
        stream = _stream(container, limits)
        index = _index(container)
        seconds = float(index.length * (stream.time_base or 1))
    with open_container(file, "video") as container:
        stream = _stream(container, limits)
        if (frame := next(decode_frames(container, stream), None)) is None:
            raise MediaError("the video is truncated or damaged: it has no frames")
        size = _square_pixel_size(frame, stream, limits)
        if not _display_matrix(frame)[0]:
            size = size[1], size[0]
    metadata = MediaMetadata(Modality.VIDEO, *size, index.frames, seconds)
    check_video(metadata, limits)
    return metadata


def check_video(metadata: MediaMetadata, limits: Limits) -> None:
    if not 0 < metadata.frames <= MAX_FRAMES or not 1e-6 < metadata.seconds <= limits.media_seconds:
        size = f"{metadata.frames} frames in {metadata.seconds:g} s"
        limit = f"{limits.media_seconds:g} s (limits.media_seconds)"
        raise MediaError(f"the video has {size}, and may last {limit}")


def read_frames(file: bytes, numbers: Sequence[int], limits: Limits) -> Iterator[Pixels]:
    """Yields the numbered frames, and decodes only what they depend on. Raises MediaError."""
    with open_container(file, "video") as container:
        index = _index(container)
    step = index.length / index.frames
    reformatter = VideoReformatter()
    # Taking each interval's middle makes rounding in the file's times harmless.
    middles = (index.times[0] + (number + 0.5) * step for number in numbers)
    times = [index.times[bisect.bisect_right(index.times, middle) - 1] for middle in middles]
    needed = set(times) if index.keyframes else set()
    with open_container(file, "video") as container:
        stream = _stream(container, limits)
        frames = decode_frames(container, stream, needed)
        shown = None
        at = index.times[0] - 1
        count = 0
        for wanted in times:
            key = bisect.bisect_right(index.keyframes, wanted) - 1
            if key > 0 and index.keyframes[key] > at + step:
                container.seek(index.keyframes[key], stream=stream)
                frames = decode_frames(container, stream, needed)
            while at < wanted and (frame := next(frames, None)):
                timed = index.keyframes and frame.pts is not None
                shown = frame
                at = frame.pts if timed else index.times[count]
                count += 1
            if shown is None or at < wanted - 2 * step:
                raise MediaError("the video is truncated or damaged")
            pixels = frame_to_srgb(shown, reformatter)
            if (size := _square_pixel_size(shown, stream, limits)) != (shown.width, shown.height):
                pixels = np.asarray(Image.fromarray(pixels).resize(size))
            yield _as_shown(pixels, shown)


def _display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """The matrix (a, b, c, d) that shows the pixel (x, y) at (ax + cy, bx + dy), to the nearest
    quarter turn or flip."""
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(data, np.int32, 5).tolist()
    sign_a, sign_b, sign_c, sign_d = (-1 if value < 0 else 1 for value in (a, b, c, d))
    return (sign_a, 0, 0, sign_d) if abs(a) >= abs(b) else (0, sign_b, sign_c, 0)


def _square_pixel_size(
    frame: av.VideoFrame, stream: av.VideoStream, limits: Limits
) -> tuple[int, int]:
    """A frame's size once it is stretched by its pixels' aspect ratio, as a DVD's frames are."""
    width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    if width * frame.height > limits.pixels:
        raise MediaError(f"a frame has more than {limits.pixels} pixels (limits.pixels)")
    return width, frame.height


def _as_shown(pixels: Pixels, frame: av.VideoFrame) -> Pixels:
    a, b, c, d = _display_matrix(frame)
    if not a:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: b + d, :: a + c]


def _stream(container: InputContainer, limits: Limits) -> av.VideoStream:
    stream = container.streams.video[0]
    if stream.width * stream.height > limits.pixels:
        raise MediaError(f"a frame has more than {limits.pixels} pixels (limits.pixels)")
    stream.codec_context.options = {"max_pixels": str(min(limits.pixels, 2**31 - 1))}
    stream.codec_context.thread_count = 1  # Files are decoded side by side.
    return stream


def _index(container: InputContainer) -> _FrameIndex:
    stream = container.streams.video[0]
    times: list[int] = []
    keyframes = []
    count = 0
    end = 0
    for packet in container.demux(stream):
        if not packet.size or packet.is_discard:
            continue
        if (count := count + 1) > MAX_FRAMES:
            raise MediaError(f"the video has more than {MAX_FRAMES} frames")
        if packet.pts is not None:
            times.append(packet.pts)
            keyframes += [packet.pts] * packet.is_keyframe
            end = max(end, packet.pts + (packet.duration or 0))
    if not count:
        raise MediaError("the video is truncated or damaged: it has no frames")
    period = max(1, round(1 / ((stream.guessed_rate or DEFAULT_FPS) * (stream.time_base or 1))))
    if len(times) < count:
        return _FrameIndex(list(range(0, count * period, period)), [], count * period, period)
    times.sort()
    end = end if end > times[-1] else times[-1] + period
    seeks = container.format.name not in ("mpegts", "mpeg")  # There, it lands only near a keyframe.
    return _FrameIndex(
        times, (sorted(keyframes) if seeks else []) or times[:1], end - times[0], period
    )
