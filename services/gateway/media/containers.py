"""Opens audio and video files with FFmpeg."""

import contextlib
import io
from collections.abc import Iterator

import av
from av.container import InputContainer

from triptych.services.gateway.request.errors import MediaError

# FFmpeg knows more formats, but some of those are lists of other files and URLs to open.
FORMATS = "mov,matroska,avi,mpegts,gif,ogg,wav,w64,mp3,flac,aac,aiff,caf"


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
        except (av.FFmpegError, OSError, ValueError) as error:
            raise MediaError(f"the {kind} is truncated or damaged: {error!s:.200}") from None
