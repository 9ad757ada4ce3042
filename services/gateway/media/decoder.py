"""Decodes files into units, off the event loop and in bounded memory.

Units can be a hundred times their file's size. So requests keep only files, and the units that were
made last are kept here. One that has been dropped is made again.
"""

import asyncio
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from triptych.runners.interface import media
from triptych.services.config.settings import Limits
from triptych.services.gateway.media.audio import sound_units
from triptych.services.gateway.media.documents import read_page
from triptych.services.gateway.media.handles import Handle
from triptych.services.gateway.media.videos import read_frames
from triptych.services.runtime.identity import content_digest
from triptych.services.runtime.machine import usable_cores

CACHE_SHARE = 0.25  # The cache of units may take this share of limits.buffered_mb.
CACHE_SECONDS = 20  # Units are dropped this long after their last use. Most are never needed again.


@dataclass(frozen=True)
class MediaSource:
    """A file that is ready to be decoded, with the options to process it by."""

    key: bytes  # This digest covers the file, the page, its options and the salt.
    file: bytes
    metadata: media.MediaMetadata  # This comes from the file's header.
    options: media.ProcessingOptions
    page: int = 0

    @property
    def pixels(self) -> int:
        return self.metadata.width * self.metadata.height


@dataclass
class DecodedMedia:
    """A decoded file's handle, and its units by content digest."""

    handle: Handle
    units: dict[bytes, media.UnitData]
    last_used: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return sum(len(unit.data) for unit in self.units.values())


class MediaDecoder:
    """Decodes files on a pool of threads, in order of arrival, and caches their units."""

    def __init__(self, processor: media.MediaProcessor, limits: Limits) -> None:
        self._processor, self._limits = processor, limits
        self._free_threads = min(8, usable_cores())
        self._threads = ThreadPoolExecutor(self._free_threads, "media")
        # The pictures that are being decoded have no more pixels, together, than one may have.
        self._free_pixels = limits.pixels
        self._free_bytes = limits.buffered_mb * 2**20 * CACHE_SHARE
        self._cache: OrderedDict[bytes, DecodedMedia] = OrderedDict()
        self._decoding: dict[bytes, asyncio.Future[DecodedMedia]] = {}
        self._queue_lock, self._finished = asyncio.Lock(), asyncio.Event()

    async def decode(self, source: MediaSource) -> DecodedMedia:
        """Returns a file's units. Raises MediaError.

        Nothing is decoded for a caller that is cancelled while it waits for a thread.
        """
        if not self._has_started(source):
            async with self._queue_lock:
                while not self._has_started(source):
                    if self._free_threads and source.pixels <= self._free_pixels:
                        self._start(source)
                    else:
                        self._finished.clear()
                        await self._finished.wait()
        if source.key in self._cache:
            self._cache.move_to_end(source.key)
            self._cache[source.key].last_used = time.monotonic()
            return self._cache[source.key]
        return await asyncio.shield(self._decoding[source.key])

    async def unit(self, source: MediaSource, digest: bytes) -> media.UnitData:
        return (await self.decode(source)).units[digest]

    def _has_started(self, source: MediaSource) -> bool:
        return source.key in self._cache or source.key in self._decoding

    def _start(self, source: MediaSource) -> None:
        def finish(future: asyncio.Future[DecodedMedia]) -> None:
            del self._decoding[source.key]
            self._free_threads += 1
            self._free_pixels += source.pixels
            self._finished.set()
            if not future.cancelled() and not future.exception():
                self._add_to_cache(source.key, future.result())

        self._free_threads -= 1
        self._free_pixels -= source.pixels
        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(self._threads, self._decode_file, source)
        future.add_done_callback(finish)
        self._decoding[source.key] = future

    def _add_to_cache(self, key: bytes, decoded: DecodedMedia) -> None:
        self._cache[key] = decoded
        self._free_bytes -= decoded.size
        while (oldest := next(iter(self._cache.values()))) is not decoded:
            if self._free_bytes >= 0 and oldest.last_used > decoded.last_used - CACHE_SECONDS:
                break
            self._free_bytes += self._cache.popitem(last=False)[1].size

    def _decode_file(self, source: MediaSource) -> DecodedMedia:
        metadata, options = source.metadata, source.options
        processor, limits = self._processor, self._limits
        if metadata.kind is media.Modality.AUDIO:
            plan = processor.plan(metadata, options)
            units = sound_units(source.file, processor.sampling_rate, plan, limits)
        elif metadata.kind is media.Modality.VIDEO:
            plan = processor.plan(metadata, options)
            units = processor.split_into_units(read_frames(source.file, plan.frames, limits), plan)
        else:
            picture = read_page(source.file, source.page, metadata, limits)
            metadata = replace(metadata, width=picture.width, height=picture.height)
            plan = processor.plan(metadata, options)
            units = processor.split_into_units([picture], plan)
        digests, distinct = [], {}
        for unit in units:
            digests.append(content_digest(unit))
            distinct[digests[-1]] = unit
        handle = Handle(facts=metadata, options=options, size=plan.size, digests=tuple(digests))
        return DecodedMedia(handle, distinct)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
