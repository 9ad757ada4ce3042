"""Loads a request's files: fetches and checks them, splits them into units, and hashes each."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from blake3 import blake3
from jinja2.utils import LRUCache

from triptych.protos.v1.inference_pb2 import MediaInfo
from triptych.runners.interface import media
from triptych.services.config.settings import Settings
from triptych.services.gateway.media.audio import check_sound, sound_metadata
from triptych.services.gateway.media.data_urls import is_data_url, read_data_url
from triptych.services.gateway.media.decoder import MediaDecoder, MediaSource
from triptych.services.gateway.media.documents import PageOptions, list_pages
from triptych.services.gateway.media.fetcher import UrlFetcher
from triptych.services.gateway.media.handles import Handle
from triptych.services.gateway.media.options import cap_options
from triptych.services.gateway.media.videos import check_video, video_metadata
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.request import errors
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.validation import MediaPart
from triptych.services.runtime.identity import MmHasher

CACHED_HANDLES = 8192  # Each takes about a kilobyte.

_Planned = tuple[MediaSource | Handle, media.MediaPlan]


@dataclass(frozen=True)
class LoadedMedia:
    """One file of a request, or one page of it, with its plan and its units' mm_hashes."""

    handle: Handle
    plan: media.MediaPlan
    hashes: tuple[bytes, ...]
    # Each function makes one unit. A file that was sent as a handle has none.
    units: Sequence[Callable[[], Awaitable[media.UnitData]]]

    @property
    def info(self) -> MediaInfo:
        (width, height), plan = self.plan.size, self.plan
        frames, units = len(plan.frames), len(plan.units)
        return MediaInfo(width=width, height=height, frames=frames, units=units, tokens=plan.tokens)


class MediaLoader:
    """Turns a request's URLs, bytes and handles into LoadedMedia."""

    def __init__(
        self, processor: media.MediaProcessor, settings: Settings, metrics: Metrics
    ) -> None:
        self._processor, self._limits, self._metrics = processor, settings.limits, metrics
        self._fetcher, self._decoder = UrlFetcher(settings), MediaDecoder(processor, self._limits)
        # A file's handle, by MediaSource.key, gives its hashes without decoding it again.
        self._handles = LRUCache(CACHED_HANDLES)

    async def load(
        self,
        parts: Sequence[MediaPart],
        options: media.ProcessingOptions,
        page_options: PageOptions,
        mm_hasher: MmHasher,
        max_tokens: float,
        ticket: AdmissionTicket,
    ) -> list[list[LoadedMedia]]:
        """Returns each file's pages, decoding none until all fit the limits and `max_tokens`."""
        if len(parts) > (limit := self._limits.media):
            cause = f"{len(parts)} files are more than {limit} (limits.media)"
            raise errors.invalid("messages", cause)
        options = cap_options(options, self._limits, self._processor)
        inspected, tokens, paged, salt = list[list[_Planned]](), 0, 0, mm_hasher.salt
        for part in parts:
            with _errors_for(part):
                file = part.source
                if isinstance(file, str) and not part.is_handle and not is_data_url(file):
                    file = await self._fetcher.fetch(file, ticket)
                own = replace(options, low_detail=part.low_detail)
                pages = await asyncio.to_thread(self._inspect, part, file, own, page_options, salt)
                if (paged := paged + len(pages) * (len(pages) > 1)) > (limit := self._limits.pages):
                    raise errors.MediaError(
                        f"{paged} pages so far are more than {limit} (limits.pages)"
                    )
            inspected.append(pages)
            if (tokens := tokens + sum(plan.tokens for _, plan in pages)) > max_tokens:
                raise errors.too_long(
                    f"the {tokens} tokens of the files up to {part.field}", max_tokens
                )
        if outdated := [i for i, pages in enumerate(inspected) if _is_outdated(*pages[0])]:
            raise errors.media_not_found(outdated)
        loaded = []
        for part, pages in zip(parts, inspected, strict=True):
            with _errors_for(part):
                loaded.append(await self._load_pages(pages, mm_hasher))
        return loaded

    async def _load_pages(self, pages: list[_Planned], mm_hasher: MmHasher) -> list[LoadedMedia]:
        """Decodes a file's pages side by side, as far as the decoder has threads."""
        tasks = [asyncio.create_task(self._load_page(*page, mm_hasher)) for page in pages]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _load_page(
        self, source: MediaSource | Handle, plan: media.MediaPlan, mm_hasher: MmHasher
    ) -> LoadedMedia:
        if isinstance(source, Handle):
            handle, units = source, []
        else:
            handle = await self._decode(source)
            if handle.facts != source.metadata:  # The picture has been turned upright.
                plan = self._processor.plan(handle.facts, source.options)
            units = [partial(self._decoder.unit, source, digest) for digest in handle.digests]
        return LoadedMedia(handle, plan, tuple(map(mm_hasher.mm_hash, handle.digests)), units)

    def _inspect(
        self,
        part: MediaPart,
        given: bytes | str,
        options: media.ProcessingOptions,
        page_options: PageOptions,
        salt: bytes,
    ) -> list[_Planned]:
        """Plans each page's units from the file's headers or its handle alone."""
        if part.is_handle:
            handle = Handle.parse(str(given))
            self._check_handle(handle.facts)
            capped = cap_options(handle.options, self._limits, self._processor)
            return [(handle, self._processor.plan(handle.facts, capped))]
        file = read_data_url(given) if isinstance(given, str) else given
        hasher = blake3(f"{part.kind} {options} {salt.hex()}\n".encode()).update(file)
        if part.kind is media.Modality.VIDEO:
            pages = [(0, video_metadata(file, self._limits))]
        elif part.kind is media.Modality.AUDIO:
            pages = [(0, sound_metadata(file, self._processor.sampling_rate, self._limits))]
        else:
            pages = list_pages(file, page_options, self._limits)
        planned = list[_Planned]()
        for page, metadata in pages:
            key = hasher.copy().update(f"{page} {metadata}".encode()).digest()
            source = MediaSource(key, file, metadata, options, page)
            planned.append((source, self._processor.plan(metadata, options)))
        return planned

    def _check_handle(self, metadata: media.MediaMetadata) -> None:
        """Holds a handle's metadata to the limits, since a client could have written it."""
        pixels = metadata.width * metadata.height
        is_sound = metadata.kind is media.Modality.AUDIO
        fits = is_sound or 0 < metadata.width <= pixels <= self._limits.pixels
        if metadata.kind not in self._processor.markers or not fits:
            raise errors.MediaError("the handle is for a file that this model cannot take")
        if metadata.kind is media.Modality.VIDEO:
            check_video(metadata, self._limits)
        elif is_sound:
            check_sound(metadata, self._processor.sampling_rate, self._limits)

    async def _decode(self, source: MediaSource) -> Handle:
        handle: Handle | None = self._handles.get(source.key)
        self._metrics.media_files.labels("hit" if handle else "miss").inc()
        if handle is None:
            handle = self._handles[source.key] = (await self._decoder.decode(source)).handle
        return handle

    async def close(self) -> None:
        self._decoder.close()
        await self._fetcher.close()


def _is_outdated(source: MediaSource | Handle, plan: media.MediaPlan) -> bool:
    """Says whether a handle's units differ from those that its options give under this model."""
    if not isinstance(source, Handle):
        return False
    return (source.size, len(source.digests)) != (plan.size, len(plan.units))


@contextlib.contextmanager
def _errors_for(part: MediaPart) -> Iterator[None]:
    try:
        yield
    except errors.MediaError as error:
        raise errors.bad_media(part.field, error) from None
