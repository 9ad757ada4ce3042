"""Cuts a request's media into units, and names each by its mm_hash."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from blake3 import blake3

from triptych.protos.v1.inference_pb2 import MediaInfo
from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    MediaProcessor,
    Modality,
    ProcessingOptions,
    UnitData,
)
from triptych.services.config.settings import Settings
from triptych.services.gateway.media.data_urls import is_data_url, read_data_url
from triptych.services.gateway.media.decoder import MediaDecoder, MediaSource
from triptych.services.gateway.media.fetcher import UrlFetcher
from triptych.services.gateway.media.handles import Handle
from triptych.services.gateway.media.images import image_size
from triptych.services.gateway.media.options import cap_options
from triptych.services.gateway.media.videos import check_video, video_metadata
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.errors import (
    MediaError,
    bad_media,
    invalid,
    media_gone,
    too_long,
)
from triptych.services.gateway.request.validation import MediaPart
from triptych.services.runtime.identity import MmHasher

MEMO_FILES = 8192  # About a kilobyte each.


@dataclass(frozen=True)
class LoadedMedia:
    """One file of a request."""

    handle: Handle
    plan: MediaPlan
    hashes: tuple[bytes, ...]
    units: Sequence[Callable[[], Awaitable[UnitData]]]  # Empty if only a handle was sent.

    @property
    def info(self) -> MediaInfo:
        (width, height), plan = self.plan.size, self.plan
        frames, units = len(plan.frames), len(plan.units)
        return MediaInfo(width=width, height=height, frames=frames, units=units, tokens=plan.tokens)


class MediaLoader:
    def __init__(self, processor: MediaProcessor, settings: Settings, metrics: Metrics) -> None:
        self._processor, self._limits, self._metrics = processor, settings.limits, metrics
        self._fetcher, self._decoder = (
            UrlFetcher(settings),
            MediaDecoder(processor, settings.limits),
        )
        self._memo: OrderedDict[bytes, Handle] = OrderedDict()  # So that no file is decoded twice.

    async def read(
        self,
        parts: Sequence[MediaPart],
        options: ProcessingOptions,
        mm_hasher: MmHasher,
        room: float,
        ticket: AdmissionTicket,
    ) -> list[LoadedMedia]:
        """Checks every file's header against the limits, and their tokens against the room,
        before it decodes any."""
        if len(parts) > (most := self._limits.media):
            raise invalid("messages", f"{len(parts)} files are more than {most} (limits.media)")
        inspected, tokens = [], 0
        for part in parts:
            with _blaming(part):
                file = part.source
                if isinstance(file, str) and not part.is_handle and not is_data_url(file):
                    file = await self._fetcher.fetch(file, ticket)
                own = replace(options, low_detail=part.low_detail)
                found, plan = await asyncio.to_thread(
                    self._inspect, part, file, own, mm_hasher.salt
                )
            inspected.append((found, plan))
            if (tokens := tokens + plan.tokens) > room:
                raise too_long(
                    f"the files up to {part.field} take {tokens} tokens, which exceeds "
                    f"the context length of {room}"
                )
        if outdated := [i for i, pair in enumerate(inspected) if _is_outdated(*pair)]:
            raise media_gone(outdated)
        media = []
        for part, (found, plan) in zip(parts, inspected, strict=True):
            if isinstance(found, Handle):
                media.append(
                    LoadedMedia(found, plan, tuple(map(mm_hasher.mm_hash, found.digests)), ())
                )
                continue
            with _blaming(part):
                handle = await self._decode(found)
            if handle.facts != found.facts:  # It has been turned upright.
                plan = self._processor.plan(handle.facts, found.options)
            units = [partial(self._decoder.unit, found, digest) for digest in handle.digests]
            media.append(
                LoadedMedia(handle, plan, tuple(map(mm_hasher.mm_hash, handle.digests)), units)
            )
        return media

    def _inspect(
        self, part: MediaPart, given: bytes | str, options: ProcessingOptions, salt: bytes
    ) -> tuple[MediaSource | Handle, MediaPlan]:
        if part.is_handle:
            handle = Handle.read(str(given))
            self._check(handle.facts)
            return handle, self._processor.plan(
                handle.facts, cap_options(handle.options, self._limits)
            )
        file = read_data_url(given) if isinstance(given, str) else given
        key = blake3(f"{part.kind} {options} {salt.hex()}\n".encode()).update(file).digest()
        if part.kind is Modality.VIDEO:
            metadata = video_metadata(file, self._limits)
        else:
            metadata = MediaMetadata(Modality.IMAGE, *image_size(file, self._limits.pixels))
        return MediaSource(key, file, metadata, options), self._processor.plan(metadata, options)

    def _check(self, metadata: MediaMetadata) -> None:
        """A handle is trusted no more than a header."""
        pixels = metadata.width * metadata.height
        if (
            metadata.kind not in self._processor.markers
            or not 0 < metadata.width <= pixels <= self._limits.pixels
        ):
            raise MediaError("the handle is for a file that this model cannot take")
        if metadata.kind is Modality.VIDEO:
            check_video(metadata, self._limits)

    async def _decode(self, source: MediaSource) -> Handle:
        handle = self._memo.pop(source.key, None)
        self._metrics.media_files.labels("hit" if handle else "miss").inc()
        self._memo[source.key] = handle = handle or (await self._decoder.decode(source)).handle
        if len(self._memo) > MEMO_FILES:
            self._memo.popitem(last=False)
        return handle

    async def close(self) -> None:
        self._decoder.close()
        await self._fetcher.close()


def _is_outdated(found: MediaSource | Handle, plan: MediaPlan) -> bool:
    if not isinstance(found, Handle):
        return False
    return (found.size, len(found.digests)) != (plan.size, len(plan.units))


@contextlib.contextmanager
def _blaming(part: MediaPart) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise bad_media(part.field, error) from None
