"""Writes a JSON answer in pieces, so that a long one stalls no other request and is never held."""

import asyncio
import itertools
import json
from collections.abc import Iterable, Iterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

PIECE_BYTES = 64 << 10  # About two milliseconds of work.


class LazyList:
    """A long JSON array, whose items are made as they are written. It can be read once."""

    def __init__(self, items: Iterable[object]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)


class _LazyListFoundError(Exception):
    """Stops the encoder, so that the value is written part by part."""


def _stop_at_lazy_list(value: object) -> None:
    if isinstance(value, LazyList):
        raise _LazyListFoundError
    raise TypeError(f"{type(value).__name__} is not JSON")


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_stop_at_lazy_list
)


def _texts(value: object) -> Iterator[str]:
    try:
        yield _ENCODER.encode(value)
    except _LazyListFoundError:
        pass
    else:
        return
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield ("," if index else "{") + _ENCODER.encode(key) + ":"
            yield from _texts(item)
        yield "}"
        return
    assert isinstance(value, Iterable)
    yield "["
    for index, item in enumerate(value):
        if index:
            yield ","
        yield from _texts(item)
    yield "]"


def json_pieces(value: object) -> Iterator[bytes]:
    """Yields a value's JSON. Only a value that holds a LazyList can take more than one piece."""
    texts: list[str] = []
    size = 0
    for text in _texts(value):
        if size >= PIECE_BYTES:
            yield "".join(texts).encode()
            texts = []
            size = 0
        texts.append(text)
        size += len(text)
    yield "".join(texts).encode()


class JsonAnswer(Response):
    """A JSON response. One of several pieces is sent in chunks, at the pace of its reader."""

    media_type = "application/json"

    def __init__(self, content: object) -> None:
        pieces = json_pieces(content)
        super().__init__(next(pieces))
        second = next(pieces, None)
        self._later_pieces = itertools.chain([second], pieces) if second else None
        if self._later_pieces:
            del self.headers["content-length"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._later_pieces:
            await super().__call__(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for piece in itertools.chain([self.body], self._later_pieces):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b""})
