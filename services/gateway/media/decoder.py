"""Decodes files into units, off the event loop and in bounded memory.

Units can be a hundred times their file's size. So requests keep only files, and the units that were
made last are kept here. One that has been dropped is made again.
"""

import asyncio
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from triptych.runners.interface.media import (
    MediaMetadata,
    MediaProcessor,
    Modality,
    ProcessingOptions,
    UnitData,
)
from triptych.services.config.settings import Limits
from triptych.services.gateway.media.handles import Handle
from triptych.services.gateway.media.images import read_image
from triptych.services.gateway.media.videos import read_frames
from triptych.services.runtime.identity import content_digest
from triptych.services.runtime.machine import usable_cores

KEPT_SHARE = 0.25  # Of limits.buffered_mb.
KEPT_SECONDS = 20  # Since the last use. Most are never needed again.


@dataclass(frozen=True)
class MediaSource:
    key: bytes  # Covers the file, its options and the salt.
    file: bytes
    facts: MediaMetadata  # From its header.
    options: ProcessingOptions

    @property
    def pixels(self) -> int:
        return self.facts.width * self.facts.height


@dataclass
class DecodedMedia:
    handle: Handle
    units: dict[bytes, UnitData]
    used: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return sum(len(unit.data) for unit in self.units.values())


class MediaDecoder:
    def __init__(self, processor: MediaProcessor, limits: Limits) -> None:
        self._processor, self._limits = processor, limits
        self._free_threads = min(8, usable_cores())
        self._threads = ThreadPoolExecutor(self._free_threads, "media")
        # The pictures that are being decoded have no more pixels, together, than one may have.
        self._free_pixels = limits.pixels
        self._room = limits.buffered_mb * 2**20 * KEPT_SHARE
        self._kept: OrderedDict[bytes, DecodedMedia] = OrderedDict()
        self._making: dict[bytes, asyncio.Future[DecodedMedia]] = {}
        self._line, self._finished = asyncio.Lock(), asyncio.Event()

    async def decode(self, source: MediaSource) -> DecodedMedia:
        """Raises MediaError. Nothing is decoded for a caller that is cancelled while it waits."""
        if not self._knows(source):
            async with self._line:
                while not self._knows(source):
                    if self._free_threads and source.pixels <= self._free_pixels:
                        self._start(source)
                    else:
                        self._finished.clear()
                        await self._finished.wait()
        if source.key in self._kept:
            self._kept.move_to_end(source.key)
            self._kept[source.key].used = time.monotonic()
            return self._kept[source.key]
        return await asyncio.shield(self._making[source.key])

    async def unit(self, source: MediaSource, digest: bytes) -> UnitData:
        return (await self.decode(source)).units[digest]

    def _knows(self, source: MediaSource) -> bool:
        return source.key in self._kept or source.key in self._making

    def _start(self, source: MediaSource) -> None:
        def finish(making: asyncio.Future[DecodedMedia]) -> None:
            del self._making[source.key]
            self._free_threads += 1
            self._free_pixels += source.pixels
            self._finished.set()
            if not making.cancelled() and not making.exception():
                self._keep(source.key, making.result())

        self._free_threads -= 1
        self._free_pixels -= source.pixels
        making = asyncio.get_running_loop().run_in_executor(self._threads, self._make, source)
        making.add_done_callback(finish)
        self._making[source.key] = making

    def _keep(self, key: bytes, pieces: DecodedMedia) -> None:
        self._kept[key] = pieces
        self._room -= pieces.size
        while (oldest := next(iter(self._kept.values()))) is not pieces:
            if self._room >= 0 and oldest.used > pieces.used - KEPT_SECONDS:
                break
            self._room += self._kept.popitem(last=False)[1].size

    def _make(self, source: MediaSource) -> DecodedMedia:
        metadata, processor = source.facts, self._processor
        if metadata.kind is Modality.VIDEO:
            plan = processor.plan(metadata, source.options)
            units = processor.split_into_units(
                read_frames(source.file, plan.frames, self._limits), plan
            )
        else:
            picture = read_image(source.file, self._limits.pixels)
            metadata = replace(metadata, width=picture.width, height=picture.height)
            units = processor.split_into_units(
                [picture], plan := processor.plan(metadata, source.options)
            )
        digests, distinct = [], {}
        for unit in units:
            digests.append(content_digest(unit))
            distinct[digests[-1]] = unit
        handle = Handle(
            facts=metadata, options=source.options, size=plan.size, digests=tuple(digests)
        )
        return DecodedMedia(handle, distinct)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
