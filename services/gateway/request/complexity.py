"""Counts a request's parts before it is parsed. Parsing a megabyte of them can cost fifty."""

import contextlib
import itertools
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from triptych.services.config.settings import Limits
from triptych.services.gateway.request.errors import RequestError, invalid, too_large

SLICE = 1 << 16
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_OPAQUE = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)


def _too_many(limits: Limits) -> RequestError:
    return too_large(f"the request has more than {limits.values} values (limits.values)")


def check_json(body: bytes | bytearray, limits: Limits, values: int = 0) -> int:
    """Bad JSON passes, for the parser to explain. Returns a count to carry on from."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = 0
    for piece in _between_strings(body):
        brackets = piece.translate(None, _NOT_BRACKETS)
        depths = list(itertools.accumulate(map(_STEPS.__getitem__, brackets), initial=depth))
        if max(depths) > limits.json_depth:
            raise invalid("", f"the JSON nests over {limits.json_depth} deep (limits.json_depth)")
        # In halves: a value may have a key, and a container has two brackets.
        depth, values = depths[-1], values + max(1, 2 * piece.count(b",") + len(brackets))
        if values > 2 * limits.values:
            raise _too_many(limits)
    return values


def _between_strings(body: bytes | bytearray) -> Iterator[bytes | bytearray]:
    """In slices, so that a refusal need not wait for the whole. No quote may be escaped."""
    at = 0
    while at < len(body):
        opens = body.find(b'"', at, at + SLICE)
        yield body[at : opens if opens >= 0 else at + SLICE]
        at = at + SLICE if opens < 0 else body.find(b'"', opens + 1) + 1 or len(body)


def check_protobuf(data: bytes, limits: Limits, kind: Descriptor) -> None:
    def values(message: Descriptor, at: int, end: int) -> Iterator[int]:
        for number, first, last in _fields(data, at, end):
            yield number
            field = message.fields_by_number.get(number)
            if field and field.message_type:
                yield from values(field.message_type, first, last)
            elif field and field.is_repeated and field.type not in _OPAQUE:
                # A packed list of token ids has a value for every three bytes, or more.
                yield from range((last - first) // 3)

    with contextlib.suppress(IndexError):  # The parser will refuse it.
        if (
            next(itertools.islice(values(kind, 0, len(data)), limits.values, None), None)
            is not None
        ):
            raise _too_many(limits)


def peek_text(data: bytes, number: int) -> str:
    """An early field of a message that may be too large or too broken to parse."""
    with contextlib.suppress(IndexError):
        for found, start, end in itertools.islice(_fields(data, 0, len(data)), 16):
            if found == number:
                return data[start : min(end, start + 1024)].decode(errors="replace")
    return ""


def _fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number, and where its contents start and end."""
    while at < end:
        tag, at = _varint(data, at)
        length = {1: 8, 5: 4}.get(tag & 7, 0)
        if tag & 7 in (0, 2):
            value, at = _varint(data, at)
            length = value if tag & 7 else 0
        yield tag >> 3, at, at + length
        at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise IndexError
