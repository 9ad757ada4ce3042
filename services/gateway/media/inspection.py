"""Fetches a request's files, and plans their units from headers alone, within the limits."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from blake3 import blake3
from jinja2.utils import LRUCache

from triptych.runners.interface import media
from triptych.services.config.settings import Limits, Settings
from triptych.services.gateway.media.data_urls import is_data_url, read_data_url
from triptych.services.gateway.media.fetcher import UrlFetcher
from triptych.services.gateway.media.handles import Handle
from triptych.services.gateway.media.options import cap_options
from triptych.services.gateway.request import errors
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.validation import MediaPart
from triptych.services.media import jobs, workers
from triptych.services.media.audio import check_sound
from triptych.services.media.documents import PageOptions, numbered_pages
from triptych.services.media.errors import MediaError
from triptych.services.media.videos import check_video
from triptych.services.runtime.fair_threads import FairThreads
from triptych.services.runtime.fairness import Share
from triptych.services.runtime.machine import usable_cores

KNOWN_FILES = 8192  # Each takes about a kilobyte a page.
BYTE_SECONDS = 1e-7  # A guess at the time that inspecting takes, for each byte of a file.


@dataclass(frozen=True)
class InspectedFile:
    """A file that is ready to be decoded. A sound has no plan until it has been."""

    key: bytes  # This digest covers the file, its options and the salt.
    data: bytes
    options: media.ProcessingOptions
    pages: Sequence[jobs.Page]
    plans: Sequence[media.MediaPlan]
    numbers: Sequence[int]  # Each page's number, from 1. A video or a sound has a 0.


@dataclass(frozen=True)
class InspectedHandle:
    handle: Handle
    plans: Sequence[media.MediaPlan]  # There is one.

    @property
    def is_outdated(self) -> bool:
        """Whether its units differ from those that its options give under this model."""
        [plan] = self.plans
        return (self.handle.size, len(self.handle.digests)) != (plan.size, len(plan.units))


Inspected = InspectedFile | InspectedHandle


class MediaInspector:
    """Reads no pixel and no sample. FFmpeg and PDFium read their headers in worker processes."""

    def __init__(self, processor: media.MediaProcessor, settings: Settings) -> None:
        self._processor = processor
        self._limits = settings.limits
        self._fetcher = UrlFetcher(settings)
        # A thread may wait for a worker, which a bad file can keep for 30 s.
        self._threads = FairThreads(min(8, 2 * usable_cores()), "media")
        self._known_pages = LRUCache(KNOWN_FILES)

    async def inspect(
        self,
        parts: Sequence[MediaPart],
        options: media.ProcessingOptions,
        page_options: PageOptions,
        salt: bytes,
        max_tokens: float,
        ticket: AdmissionTicket,
        share: Share,
    ) -> list[Inspected]:
        """Raises RequestError as soon as the files exceed a limit or `max_tokens`."""
        limits = self._limits
        field = parts[0].field.partition("[")[0] if parts else ""  # The list that has them all.
        if len(parts) > limits.media:
            cause = f"{len(parts)} files are more than {limits.media} (limits.media)"
            raise errors.invalid(field, cause)
        kinds = Counter(part.kind for part in parts if not part.is_handle)
        _check_counts(kinds, limits, field)
        options = cap_options(options, limits, self._processor)
        files = list[Inspected]()
        tokens = 0
        pages = 0
        for part in parts:
            with errors_for(part.field):
                source = part.source
                if isinstance(source, str) and not part.is_handle and not is_data_url(source):
                    source = await self._fetcher.fetch(source, ticket)
                own = replace(options, low_detail=part.low_detail)
                inspect = partial(self._inspect, part, source, own, page_options, salt)
                file = await self._threads.run(inspect, share, len(source) * BYTE_SECONDS)
                if len(file.plans) > 1:
                    pages += len(file.plans)
                if pages > limits.pages:
                    cause = f"{pages} pages so far are more than {limits.pages} (limits.pages)"
                    raise MediaError(cause)
            if isinstance(file, InspectedHandle):  # Only a handle itself says what kind it is.
                kinds[file.handle.facts.kind] += 1
                _check_counts(kinds, limits, field)
            files.append(file)
            tokens += sum(plan.tokens for plan in file.plans)
            check_tokens(tokens, max_tokens, part)
        handles = ((i, file) for i, file in enumerate(files) if isinstance(file, InspectedHandle))
        outdated = [index for index, handle in handles if handle.is_outdated]
        if outdated:
            raise errors.media_not_found(outdated)
        return files

    def _inspect(
        self,
        part: MediaPart,
        source: bytes | str,
        options: media.ProcessingOptions,
        page_options: PageOptions,
        salt: bytes,
    ) -> Inspected:
        if part.is_handle:
            handle = Handle.parse(str(source))
            self._check_handle(handle.facts)
            capped = cap_options(handle.options, self._limits, self._processor)
            return InspectedHandle(handle, [self._processor.plan(handle.facts, capped)])
        data = read_data_url(source) if isinstance(source, str) else source
        key = blake3(f"{part.kind} {options} {salt.hex()}\n".encode()).update(data).digest()
        pages_key = blake3(key + str(page_options).encode()).digest()
        numbered = self._known_pages.get(pages_key)
        if not numbered:
            numbered = self._read_headers(part.kind, data, page_options)
            self._known_pages[pages_key] = numbered
        pages = [page for _, page in numbered]
        sizes = () if part.kind is media.Modality.AUDIO else (size for _, size in pages)
        plans = [self._processor.plan(size, options) for size in sizes]
        return InspectedFile(key, data, options, pages, plans, [number for number, _ in numbered])

    def _read_headers(
        self, kind: media.Modality, data: bytes, page_options: PageOptions
    ) -> list[tuple[int, jobs.Page]]:
        if kind is media.Modality.IMAGE:
            return numbered_pages(data, page_options, self._limits)
        if kind is media.Modality.VIDEO:
            [metadata] = workers.call(jobs.video_metadata, workers.SharedFile(data), self._limits)
            return [(0, (0, metadata))]
        [seconds] = workers.call(jobs.sound_seconds, workers.SharedFile(data), self._limits)
        samples = round(seconds * self._processor.sampling_rate)
        return [(0, (0, media.MediaMetadata(kind, 0, 0, samples, seconds)))]

    def _check_handle(self, metadata: media.MediaMetadata) -> None:
        """Holds a handle's metadata to the limits, since a client could have written it."""
        pixels = metadata.width * metadata.height
        is_sound = metadata.kind is media.Modality.AUDIO
        fits = is_sound or 0 < metadata.width <= pixels <= self._limits.pixels
        if metadata.kind not in self._processor.markers or not fits:
            raise MediaError("the handle is for a file that this model cannot take")
        if metadata.kind is media.Modality.VIDEO:
            check_video(metadata, self._limits)
        elif is_sound:
            check_sound(metadata, self._processor.sampling_rate, self._limits)

    async def close(self) -> None:
        self._threads.close()
        await self._fetcher.close()


def _check_counts(kinds: Counter[media.Modality], limits: Limits, field: str) -> None:
    for kind, key, most in (
        (media.Modality.IMAGE, "images", limits.images),
        (media.Modality.VIDEO, "videos", limits.videos),
        (media.Modality.AUDIO, "sounds", limits.sounds),
    ):
        if most is not None and kinds[kind] > most:
            cause = f"{kinds[kind]} {key} are more than {most} (limits.{key})"
            raise errors.invalid(field, cause)


def check_tokens(tokens: int, max_tokens: float, last_part: MediaPart) -> None:
    if tokens > max_tokens:
        what = f"the {tokens} tokens of the files up to {last_part.field}"
        raise errors.too_long(what, max_tokens)


@contextlib.contextmanager
def errors_for(field: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise errors.bad_media(field, error) from None
