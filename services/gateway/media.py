"""Cuts a request's media into units, and names each by its mm_hash."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from blake3 import blake3

from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.runners.models.family import Family, UnitData
from triptych.runners.precision import Precision
from triptych.services.gateway.errors import MediaError, RequestError
from triptych.services.gateway.images import read_image
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.urls import Fetcher, is_data_url, read_data_url
from triptych.services.gateway.validation import ImagePart
from triptych.services.identity import mm_hash
from triptych.services.machine import usable_cores

MEMO_FILES = 8192  # About a kilobyte each.


@dataclass(frozen=True)
class Cut:
    layout: tuple[int, ...]
    hashes: tuple[bytes, ...]


Units = dict[bytes, UnitData]


class Media:
    """One file of a request. Its units are large, so they are made again rather than kept."""

    def __init__(
        self, cut: Cut, units: Units | None, make: Callable[[], asyncio.Future[tuple[Cut, Units]]]
    ) -> None:
        self.cut, self._units, self._make = cut, units, make
        self._making: asyncio.Future[tuple[Cut, Units]] | None = None

    async def unit(self, mm_hash: bytes) -> UnitData:
        if self._units:
            return self._units[mm_hash]
        self._making = self._making or self._make()
        return (await asyncio.shield(self._making))[1][mm_hash]

    def forget_units(self) -> None:
        self._units = self._making = None


class MediaReader:
    def __init__(
        self, family: Family, precision: Precision, hosts: Collection[str], metrics: Metrics
    ) -> None:
        self._family, self._precision, self._metrics = family, precision, metrics
        self._fetcher = Fetcher(hosts)
        # A decoded picture can take hundreds of megabytes, so few are decoded at once.
        self._threads = ThreadPoolExecutor(min(8, usable_cores()), "media")
        # By the file's digest and options, so that a repeated file is not decoded.
        self._memo: OrderedDict[tuple[bytes, bool], Cut] = OrderedDict()

    async def read(self, part: ImagePart) -> Media:
        try:
            source = part.source
            if isinstance(source, str) and not is_data_url(source):
                source = await self._fetcher.fetch(source)
            file, digest = await asyncio.to_thread(_digest, source)

            def make() -> asyncio.Future[tuple[Cut, Units]]:
                cut = partial(self._cut, file, part.low_detail)
                return asyncio.get_running_loop().run_in_executor(self._threads, cut)

            key, units = (digest, part.low_detail), None
            cut = self._memo.pop(key, None)
            self._metrics.media_files.labels("miss" if cut is None else "hit").inc()
            if cut is None:
                cut, units = await make()
        except MediaError as error:
            raise RequestError(ErrorDetail.REASON_INVALID_MEDIA, str(error), part.field) from None
        self._memo[key] = cut
        if len(self._memo) > MEMO_FILES:
            self._memo.popitem(last=False)
        return Media(cut, units, make)

    def _cut(self, file: bytes, low_detail: bool) -> tuple[Cut, Units]:
        vision, picture = self._family.vision, read_image(file)
        assert vision, "validation refuses pictures for a text-only model"
        layout = vision.layout(picture.width, picture.height, low_detail)
        units = vision.cut(picture, layout)
        hashes = tuple(mm_hash(self._family, self._precision, unit) for unit in units)
        return Cut(layout, hashes), dict(zip(hashes, units, strict=True))

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._fetcher.close()


def _digest(source: bytes | str) -> tuple[bytes, bytes]:
    file = read_data_url(source) if isinstance(source, str) else source
    return file, blake3(file).digest()
