"""Writes a HEIC picture, which pi-heif can only read: one HEVC frame in HEIF's boxes."""

import io
import struct

import av

from support.recordings import clip


def _box(name, *parts, version=None):
    body = (b"" if version is None else bytes([version, 0, 0, 0])) + b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), name) + body


def heic(picture):
    quiet = {"x265-params": "log-level=none:bframes=0:pools=1"}
    with av.open(io.BytesIO(clip([picture], kind="mp4", codec="libx265", **quiet))) as video:
        config, frame = video.streams[0].codec_context.extradata, bytes(next(video.demux()))
    head = _box(b"ftyp", b"heic", bytes(4), b"mif1heic")
    size = _box(b"ispe", struct.pack(">II", *picture.size), version=0)
    # The only item, number 1, has both properties, and lies right after the head of `mdat`.
    uses = _box(b"ipma", struct.pack(">IHBBB", 1, 1, 2, 0x81, 2), version=0)
    place = struct.pack(">BBHHHHII", 0x44, 0, 1, 1, 0, 1, len(head) + 8, len(frame))
    item = _box(b"infe", struct.pack(">HH4sx", 1, 0, b"hvc1"), version=2)
    meta = _box(
        b"meta",
        _box(b"hdlr", bytes(4), b"pict", bytes(13), version=0),
        _box(b"pitm", struct.pack(">H", 1), version=0),
        _box(b"iloc", place, version=0),
        _box(b"iinf", struct.pack(">H", 1), item, version=0),
        _box(b"iprp", _box(b"ipco", _box(b"hvcC", config), size), uses),
        version=0,
    )
    return head + _box(b"mdat", frame) + meta
