"""Opens audio and video files with FFmpeg."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from triptych.services.gateway.request.errors import MediaError

# FFmpeg knows more formats, but some of those are lists of other files and URLs to open.
FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,dv,mxf,rm,h264,hevc,m4v,gif,ogg,"
    "wav,w64,mp3,flac,aac,aiff,caf,amr,au,ac3,eac3,wv,ape,qcp"
)
# Like FFmpeg's own command, we skip packets that cannot be decoded: up to this share of them.
MAX_SKIPPED_SHARE = 0.5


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


def decode_frames(container: InputContainer, stream: Stream) -> Iterator[Any]:
    """Yields a stream's frames, from the container's present place on. Raises MediaError."""
    packets = skipped = 0
    for packet in container.demux(stream):
        packets += bool(packet.size)
        try:
            frames = packet.decode()
        except av.FFmpegError:
            skipped += 1
        else:
            yield from frames
    if skipped > MAX_SKIPPED_SHARE * packets:
        raise MediaError(f"the {stream.type} is damaged: most of it cannot be decoded")
