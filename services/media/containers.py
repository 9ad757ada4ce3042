"""Opens audio and video files with FFmpeg."""

import contextlib
import io
from collections.abc import Container, Iterator
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from triptych.services.media.errors import MediaError

# FFmpeg knows more formats, but some of those are lists of other files and URLs to open.
FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,dv,mxf,rm,h264,hevc,m4v,gif,ogg,"
    "wav,w64,mp3,flac,aac,aiff,caf,amr,au,ac3,eac3,wv,ape,qcp"
)
# Like FFmpeg's own command, we skip packets that cannot be decoded: up to this share of them.
MAX_SKIPPED_SHARE = 0.5
# A file is refused if it lacks this share of the length that its header states, and a second.
MAX_LOST_SHARE = 0.2
# These formats state their length, where FFmpeg estimates that of others from the bit rate.
# Their packets follow each other with no gap, so any that is missing has been lost.
GAPLESS_FORMATS = ("flac", "aiff", "caf", "wv", "ape")
# These state their length too, but may have gaps on purpose.
TIMED_FORMATS = ("mov", "matroska", "ogg")
# In these codecs no frame depends on a non-reference frame. In HEVC, a higher layer's may.
SKIPPING_CODECS = ("h264",)


@contextlib.contextmanager
def open_container(file: bytes, kind: str) -> Iterator[InputContainer]:
    """Opens a file that has a stream of this kind, "audio" or "video".

    Raises MediaError, also in place of FFmpeg's errors from within the block.
    """
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
    try:
        container = av.open(io.BytesIO(file), "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        cause = "it is truncated, or of an unknown format" if file else "the file is empty"
        raise MediaError(f"not {kind}: {cause}") from None
    with container:
        if not any(stream.codec_context for stream in getattr(container.streams, kind)):
            raise MediaError(f"not {kind}: the file has no {kind} stream that can be decoded")
        try:
            yield container
        except (av.FFmpegError, OSError, ValueError):
            raise MediaError(f"the {kind} is truncated or damaged") from None


def decode_frames(
    container: InputContainer, stream: Stream, wanted: Container[int] = ()
) -> Iterator[Any]:
    """Yields a stream's frames, from the container's present place on. Raises MediaError.

    Given the times of the `wanted` frames, it leaves out others on which no frame depends.
    """
    packets = skipped = 0
    can_skip = stream.codec_context.name in SKIPPING_CODECS
    for packet in container.demux(stream):
        if wanted and can_skip:
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        packets += bool(packet.size)
        try:
            frames = packet.decode()
        except av.FFmpegError:
            skipped += 1
        else:
            yield from frames
    if skipped > MAX_SKIPPED_SHARE * packets:
        raise MediaError(f"the {stream.type} is damaged: most of it cannot be decoded")


def check_length(container: InputContainer, kind: str) -> None:
    """Raises MediaError for a file that has lost much of its length. It may read the container to
    its end, and decodes nothing."""
    stated = (container.duration or 0) / av.time_base
    name = container.format.name.partition(",")[0]
    if name == "mp3" and container.streams.audio[0].bit_rate:
        # A length that FFmpeg has estimated always agrees with this. A header's may not.
        found = 8 * (container.size or 0) / container.streams.audio[0].bit_rate
    elif name in GAPLESS_FORMATS:
        found = sum(seconds for _, seconds in _packet_times(container))
    elif name in TIMED_FORMATS:
        found = max(map(sum, _packet_times(container)), default=0)
    else:
        return
    if stated - found > max(1, MAX_LOST_SHARE * stated):
        cause = f"it has {found:.1f} s of the {stated:.1f} s that its header states"
        raise MediaError(f"the {kind} is truncated or damaged: {cause}")


def _packet_times(container: InputContainer) -> Iterator[tuple[float, float]]:
    """Yields the start and the length of each packet of any stream, in seconds."""
    for packet in container.demux():
        if packet.size and packet.pts is not None and packet.time_base:
            tick = float(packet.time_base)
            yield packet.pts * tick, (packet.duration or 0) * tick
