"""Counts a request's parts before it is parsed. Parsing a megabyte of them can cost fifty."""

import contextlib
import itertools
from collections.abc import Iterator

from triptych.protos.v1.inference_pb2 import GenerateRequest
from triptych.services.gateway.errors import RequestError, invalid, too_large
from triptych.services.settings import Limits

_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)


def _too_many(limits: Limits) -> RequestError:
    return too_large(f"the request has more than {limits.values} values (limits.values)")


def check_json(body: bytes | bytearray, limits: Limits) -> None:
    """Bad JSON passes, for the parser to explain."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    between, at = [], 0  # What lies outside the strings.
    while (opens := body.find(b'"', at)) >= 0 and (closes := body.find(b'"', opens + 1)) >= 0:
        between.append(body[at:opens])
        at = closes + 1
        if len(between) > 2 * limits.values:  # Each may have a key.
            raise _too_many(limits)
    skeleton = b"".join([*between, body[at:] if opens < 0 else body[at:opens]])
    brackets = skeleton.translate(None, _NOT_BRACKETS)
    depths = itertools.accumulate(map(_STEPS.__getitem__, brackets[: 2 * limits.values]))
    if max(depths, default=0) > limits.json_depth:
        raise invalid(
            "", f"the JSON is nested more than {limits.json_depth} deep (limits.json_depth)"
        )
    if skeleton.count(b",") + len(brackets) // 2 > limits.values:
        raise _too_many(limits)


def check_protobuf(data: bytes, limits: Limits) -> None:
    """For a GenerateRequest, whose repeated fields are all within two levels."""
    nested = {f.number for f in GenerateRequest.DESCRIPTOR.fields if f.message_type}

    def fields() -> Iterator[object]:
        for number, start, end in _fields(data, 0, len(data)):
            yield number
            if number in nested:
                yield from _fields(data, start, end)

    with contextlib.suppress(IndexError):  # The parser will refuse it.
        if next(itertools.islice(fields(), limits.values, None), None) is not None:
            raise _too_many(limits)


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
