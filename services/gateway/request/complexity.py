"""Counts a request's values before it is parsed, since parsing 1 MB of them can take 50 MB."""

import contextlib
import itertools
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from triptych.services.config.settings import Limits
from triptych.services.gateway.request.errors import RequestError, invalid, too_large

SLICE_BYTES = 1 << 16
_STEPS = {ord("["): 1, ord("]"): -1}
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_OPAQUE = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)


def _too_many(limits: Limits) -> RequestError:
    return too_large(f"the request has more than {limits.values} values (limits.values)")


def check_json(body: bytes | bytearray, limits: Limits, values: int = 0) -> int:
    """Checks a document against `limits.values` and `limits.json_depth`.

    Each array, object and scalar is one value, and keys are not counted. Returns `values` plus
    the document's count, so that several documents can share a limit. Malformed JSON within the
    limits passes, for the parser to explain.
    """
    depth = tokens = 0
    previous = b""
    values += 1  # The root. Every other value is followed by a comma or a closing bracket.
    for outline in _outlines(body):
        brackets = outline.translate(None, _NOT_BRACKETS)
        depths = list(itertools.accumulate(map(_STEPS.__getitem__, brackets), initial=depth))
        if max(depths) > limits.json_depth:
            raise invalid("", f"the JSON nests over {limits.json_depth} deep (limits.json_depth)")
        closed = brackets.count(b"]")
        empty = closed and (previous + outline).count(b"[]")
        values += outline.count(b",") + closed - empty
        # Valid JSON has at most two of these for each value. They bound the work on any other.
        tokens += outline.count(b'"') + closed
        if values > limits.values or tokens > 2 * limits.values:
            raise _too_many(limits)
        depth = depths[-1]
        previous = outline[-1:] or previous
    return values


def _outlines(body: bytes | bytearray) -> Iterator[bytes]:
    """Yields JSON without whitespace, with each string as one quote and braces as brackets.

    It comes in slices, so that a refusal need not wait for the whole body.
    """
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    at = 0
    while at < len(body):
        parts = bytes(body[at : at + SLICE_BYTES]).split(b'"')
        at += SLICE_BYTES
        if len(parts) % 2 == 0:  # The slice ends within a string, so the next starts after it.
            at = body.find(b'"', at) + 1 or len(body)
            parts.append(b"")
        yield b'"'.join(parts[::2]).translate(_BRACES_TO_BRACKETS, b" \t\r\n")


def check_protobuf(data: bytes, limits: Limits, kind: Descriptor) -> None:
    """Checks a serialized message's fields, at every depth, against `limits.values`."""

    def values(message: Descriptor, at: int, end: int) -> Iterator[int]:
        for number, first, last in _fields(data, at, end):
            yield number
            field = message.fields_by_number.get(number)
            if field and field.message_type:
                yield from values(field.message_type, first, last)
            elif field and field.is_repeated and field.type not in _OPAQUE:
                # A packed list of token ids has a value for every three bytes, or more.
                yield from range((last - first) // 3)

    with contextlib.suppress(IndexError):  # The parser will refuse a truncated message.
        excess = itertools.islice(values(kind, 0, len(data)), limits.values, None)
        if next(excess, None) is not None:
            raise _too_many(limits)


def peek_text(data: bytes, number: int) -> str:
    """Reads an early text field of a message that may be too large or too broken to parse."""
    with contextlib.suppress(IndexError):
        for found, start, end in itertools.islice(_fields(data, 0, len(data)), 16):
            if found == number:
                return data[start : min(end, start + 1024)].decode(errors="replace")
    return ""


def _fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yields each field's number, and where its contents start and end."""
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
