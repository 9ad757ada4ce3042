"""The threads on which a gateway does the work that grows with a request's text."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.runtime.fair_threads import FairThreads
from triptych.services.runtime.machine import usable_cores

T = TypeVar("T")

MIN_THREADS = 2
MAX_THREADS = 8
BYTE_SECONDS = 1e-6  # A guess at the time that tokenizing takes, for each byte of a request.


class TextThreads:
    """Runs requests' functions in fair order, and records their waits as the queue `tokenizer`."""

    def __init__(self) -> None:
        count = max(MIN_THREADS, min(MAX_THREADS, usable_cores()))
        self._threads = FairThreads(count, "tokenizer")

    async def run(self, function: Callable[[], T], ctx: RequestContext, size: int = 0) -> T:
        """`size` is the bytes of text that the function reads, if that is not the whole request."""
        seconds = (size or ctx.ticket.bytes) * BYTE_SECONDS
        waiting = partial(ctx.timeline.waiting, "tokenizer")
        return await self._threads.run(function, ctx.share, seconds, waiting)

    async def collect(self, items: Iterable[T], ctx: RequestContext, size: int = 0) -> list[T]:
        """Lists an iterable that blocks. Other requests get their turns between its items."""
        seconds = (size or ctx.ticket.bytes) * BYTE_SECONDS
        waiting = partial(ctx.timeline.waiting, "tokenizer")
        return await self._threads.collect(items, ctx.share, seconds, waiting)
