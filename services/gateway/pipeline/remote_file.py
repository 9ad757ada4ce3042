"""A file that encoders decode for this gateway, and the units that they hold of it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triptych.protos.internal import encoder_pb2
from triptych.services.gateway.routing.peer import Peer, PeerError, TrackedCall
from triptych.services.lm_protocol.wire import share_message
from triptych.services.media.decode_job import DecodeJob
from triptych.services.media.errors import MediaError
from triptych.services.runtime.fairness import Share

# Units that were decoded again are held this long, for the encodings that are still to come.
LINGER_SECONDS = 5


class DecodeCall:
    """One encoder's decoding of some pages. It holds their units until the call ends."""

    def __init__(
        self, peer: Peer, request: encoder_pb2.DecodeRequest, numbers: Sequence[int]
    ) -> None:
        self.peer = peer
        self.opened = time.monotonic()
        loop = asyncio.get_running_loop()
        self._pages: dict[int, asyncio.Future[encoder_pb2.DecodedPage | Exception]] = {
            number: loop.create_future() for number in numbers
        }
        self._unbilled_seconds: dict[int, float] = {}  # By page.
        peer.files += 1
        self._call: Any = peer.encoder.Decode(request, metadata=peer.metadata)
        self._tracked = TrackedCall(peer, self._call)
        self._reader = asyncio.create_task(self._read())

    def has(self, number: int) -> bool:
        return number in self._pages and not self._call.done()

    async def page(self, number: int) -> encoder_pb2.DecodedPage:
        """Raises MediaError or PeerError."""
        result = await asyncio.shield(self._pages[number])
        if isinstance(result, Exception):
            raise result
        return result

    def take_seconds(self, number: int) -> float:
        """Returns the time that a page took to its first caller, so that it is billed once."""
        return self._unbilled_seconds.pop(number, 0.0)

    async def _read(self) -> None:
        try:
            for number, future in self._pages.items():
                page = await self._tracked.wait(self._call.read())
                if page.error:
                    raise MediaError(page.error)
                self._unbilled_seconds[number] = page.work_seconds
                future.set_result(page)
        except (MediaError, PeerError) as error:
            self.close()
            for future in self._pages.values():
                if not future.done():
                    future.set_result(error)
        finally:
            self.peer.files -= 1

    def close(self) -> None:
        self._tracked.close()


class RemoteFile:
    """The gateway keeps the file, so any encoder can decode it again. Its pages are numbered by
    their place in the job."""

    def __init__(self, data: bytes, job: DecodeJob, compatibility_id: str) -> None:
        self._data = data
        self.job = job
        self._compatibility_id = compatibility_id
        self._calls: list[DecodeCall] = []
        self._holders = 0
        self._closing: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def held(self, linger: float = 0) -> Iterator[None]:
        """Keeps the units on their encoders during the block, and for `linger` seconds more."""
        self._holders += 1
        if self._closing:
            self._closing.cancel()
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders and self._calls:
                self._closing = asyncio.get_running_loop().call_later(linger, self._close)

    def _close(self) -> None:
        while self._calls:
            self._calls.pop().close()

    def find(self, number: int, peer: Peer | None = None) -> DecodeCall | None:
        """Returns the newest call that has this page, on `peer` if that is given."""
        calls = (call for call in reversed(self._calls) if peer in (None, call.peer))
        return next((call for call in calls if call.has(number)), None)

    def decode(self, peer: Peer, numbers: Sequence[int], share: Share) -> DecodeCall:
        pages = [self.job.pages[number] for number in numbers]
        job = self.job.model_copy(update={"pages": pages}).model_dump_json(exclude_defaults=True)
        request = encoder_pb2.DecodeRequest(
            compatibility_id=self._compatibility_id,
            file=self._data,
            job=job,
            share=share_message(share),
        )
        self._calls.append(DecodeCall(peer, request, numbers))
        return self._calls[-1]


@dataclass(frozen=True)
class RemoteUnit:
    """One unit of a RemoteFile, as a UnitSource."""

    file: RemoteFile
    page: int
    index: int
    tokens: int
    share: Share  # Of the request for which the file is decoded again, if it must be.

    @contextlib.asynccontextmanager
    async def locate(self, peer: Peer, only_there: bool) -> AsyncIterator[encoder_pb2.Unit]:
        file = self.file
        with file.held(LINGER_SECONDS):
            call = file.find(self.page, peer)
            if not call and not only_there:
                call = file.find(self.page)
            # A prompt is computed in order, so the later pages will be needed too.
            call = call or file.decode(peer, range(self.page, len(file.job.pages)), self.share)
            page = await call.page(self.page)
            unit = page.units[self.index]
            yield encoder_pb2.Unit(shape=unit.shape, memory=page.memory, offset=unit.offset)
