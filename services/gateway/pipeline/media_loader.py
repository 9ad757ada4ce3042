"""Loads a request's files: has encoders decode the unknown ones, and hashes each unit."""

import asyncio
import itertools
import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from triptych.protos.internal import encoder_pb2
from triptych.protos.v1.inference_pb2 import MediaInfo
from triptych.runners.interface import media
from triptych.services.config.settings import Settings
from triptych.services.gateway.media import inspection
from triptych.services.gateway.media.handles import Handle
from triptych.services.gateway.media.inspection import InspectedFile, InspectedHandle
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import EmbeddingProvider, UnitSource
from triptych.services.gateway.pipeline.generation import Pipeline
from triptych.services.gateway.pipeline.page_cache import CachedPage, PageCache
from triptych.services.gateway.pipeline.remote_file import RemoteFile, RemoteUnit
from triptych.services.gateway.request.validation import MediaPart
from triptych.services.media.decode_job import DecodeJob
from triptych.services.media.documents import PageOptions
from triptych.services.media.page_text import MAX_PAGE_BYTES
from triptych.services.runtime.budget import Budget
from triptych.services.runtime.tasks import discard

# The units that encoders hold for this gateway may take this share of limits.buffered_mb. Later
# requests wait, since files that were decoded far ahead of the towers would evict each other.
UNITS_SHARE = 0.5
EARLY_UNITS = 32  # So many units of a document are encoded while its later pages are decoded.
# Of PDFs' text, for all of a request's choices, since each carries a copy that its replica indexes.
DRAFTED_TEXT_BYTES = 2 * MAX_PAGE_BYTES


@dataclass(frozen=True)
class LoadedMedia:
    """One file of a request, or one page of it, with its plan and its units' mm_hashes."""

    handle: Handle
    plan: media.MediaPlan
    hashes: tuple[bytes, ...]
    units: Sequence[UnitSource]  # A file that was sent as a handle has none.
    text: bytes = field(default=b"", repr=False)  # A PDF's own text, packed.
    number: int = 0  # The page's number in its file, from 1. Only a picture or a document has one.

    @property
    def info(self) -> MediaInfo:
        width, height = self.plan.size
        return MediaInfo(
            width=width,
            height=height,
            frames=len(self.plan.frames),
            units=len(self.plan.units),
            tokens=self.plan.tokens,
        )


def texts_to_draft_from(files: Sequence[Sequence[LoadedMedia]], choices: int) -> list[bytes]:
    """Returns the text of a request's first PDF pages, as far as it fits DRAFTED_TEXT_BYTES."""
    texts = [page.text for file in files for page in file if page.text]
    sizes = itertools.accumulate(len(text) * choices for text in texts)
    return [text for text, size in zip(texts, sizes, strict=True) if size <= DRAFTED_TEXT_BYTES]


class MediaLoader:
    """Turns a request's URLs, bytes and handles into LoadedMedia."""

    def __init__(
        self,
        processor: media.MediaProcessor,
        settings: Settings,
        pipeline: Pipeline,
        encodes_early: bool = True,
    ) -> None:
        """`encodes_early` has a document's first pages encoded into the store as they come."""
        self._early_units = EARLY_UNITS if encodes_early else 0
        self._processor = processor
        self._limits = settings.limits
        self._pipeline = pipeline
        self._inspector = inspection.MediaInspector(processor, settings)
        self._unit_bytes = Budget(int(self._limits.buffered_mb * 2**20 * UNITS_SHARE))
        self._pages = PageCache()
        # Requests that bring the same file at once share its decoding.
        self._remote_files = weakref.WeakValueDictionary[object, RemoteFile]()

    async def load(
        self,
        parts: Sequence[MediaPart],
        options: media.ProcessingOptions,
        page_options: PageOptions,
        max_tokens: float,
        ctx: RequestContext,
    ) -> list[list[LoadedMedia]]:
        """Returns each file's pages, decoding none until all fit the limits and `max_tokens`."""
        files = await self._inspector.inspect(
            parts,
            options=options,
            page_options=page_options,
            max_tokens=max_tokens,
            salt=ctx.mm_hasher.salt,
            ticket=ctx.ticket,
            share=ctx.share,
        )
        started = time.monotonic()
        await self._reserve_units(files, ctx)
        tasks = [asyncio.create_task(self._load_file(file, max_tokens, ctx)) for file in files]
        loaded = []
        tokens = 0
        try:
            for part, task in zip(parts, tasks, strict=True):
                with inspection.errors_for(part.field):
                    loaded.append(await task)
                tokens += sum(page.plan.tokens for page in loaded[-1])
                inspection.check_tokens(tokens, max_tokens, part)  # A sound's are now known too.
        finally:
            for task in tasks:
                discard(task)
        ctx.timeline.reading_seconds += time.monotonic() - started
        return loaded

    async def _reserve_units(
        self, files: Sequence[inspection.Inspected], ctx: RequestContext
    ) -> None:
        """Waits until the encoders have room for the units of the files that must be decoded."""
        unknown = (
            file for file in files if isinstance(file, InspectedFile) and self._unknown(file)
        )
        size = min(sum(map(_unit_bytes, unknown)), self._unit_bytes.total // 2)
        if size:
            with ctx.timeline.waiting("memory"):
                grant = await self._unit_bytes.take(size, ctx.share)
            ctx.until_prefill.callback(self._unit_bytes.give_back, grant)

    def _unknown(self, file: InspectedFile) -> list[int]:
        """Returns the places of the pages that must be decoded before their hashes are known."""
        return [n for n, page in enumerate(file.pages) if (file.key, page) not in self._pages]

    async def _load_file(
        self, file: inspection.Inspected, max_tokens: float, ctx: RequestContext
    ) -> list[LoadedMedia]:
        if isinstance(file, InspectedHandle):
            hashes = tuple(map(ctx.mm_hasher.mm_hash, file.handle.digests))
            return [LoadedMedia(file.handle, file.plans[0], hashes, ())]
        remote = self._remote_file(file, max_tokens, ctx.share.background)
        ctx.until_prefill.enter_context(remote.held())
        loaded: list[LoadedMedia] = []
        early_units = 0
        for number, page in enumerate(file.pages):
            known = self._pages.get((file.key, page))
            self._pipeline.metrics.media_files.labels("hit" if known else "miss").inc()
            handle, text = known or await self._decode(file, remote, number, ctx)
            if file.plans and handle.facts == page[1]:
                plan = file.plans[number]
            else:  # It is a sound, or a picture that has been turned upright.
                plan = self._processor.plan(handle.facts, file.options)
            hashes = tuple(map(ctx.mm_hasher.mm_hash, handle.digests))
            units = [
                RemoteUnit(remote, page=number, index=index, tokens=rows, share=ctx.share)
                for index, (_, _, rows) in enumerate(plan.units[: len(hashes)])
            ]
            loaded.append(LoadedMedia(handle, plan, hashes, units, text, file.numbers[number]))
            if not known and number < len(file.pages) - 1 and early_units < self._early_units:
                early_units += len(units)
                self._encode_early(loaded[-1], ctx)
        return loaded

    def _remote_file(self, file: InspectedFile, max_tokens: float, background: bool) -> RemoteFile:
        """A live request shares no decoding that waits in the background queue."""
        most = None if max_tokens == math.inf else int(max_tokens)
        job = DecodeJob(
            pages=file.pages, options=file.options, limits=self._limits, max_tokens=most
        )
        remote = RemoteFile(file.data, job, self._pipeline.peers.compatibility_id)
        return self._remote_files.setdefault((file.key, most, background, *file.pages), remote)

    async def _decode(
        self, file: InspectedFile, remote: RemoteFile, number: int, ctx: RequestContext
    ) -> CachedPage:
        page = await self._decoded_page(file, remote, number, ctx)
        _, facts = file.pages[number]
        facts = replace(facts, width=page.width, height=page.height, frames=page.frames)
        if facts.kind is media.Modality.AUDIO:
            facts = replace(facts, seconds=facts.frames / self._processor.sampling_rate)
        size = self._processor.plan(facts, file.options).size
        digests = tuple(unit.digest for unit in page.units)
        handle = Handle(facts=facts, options=file.options, size=size, digests=digests)
        decoded = CachedPage(handle, page.text)
        if digests:  # A sound that is too long for this request has none.
            self._pages.put((file.key, file.pages[number]), decoded)
        return decoded

    async def _decoded_page(
        self, file: InspectedFile, remote: RemoteFile, number: int, ctx: RequestContext
    ) -> encoder_pb2.DecodedPage:
        """Waits for a page, and has another encoder go on if its own is lost."""
        coordinator = self._pipeline.coordinator
        retries = coordinator.new_retries()
        while True:
            async with (
                retries.attempt(),
                coordinator.dispatcher.decoder(ctx.share.background) as peer,
            ):
                call = remote.find(number)
                if not call:
                    later = (n for n in self._unknown(file) if n > number)
                    call = remote.decode(peer, [number, *later], ctx.share)
                with ctx.timeline.waiting("decoder"):
                    page = await call.page(number)
                ctx.timeline.add("read", call.peer.status.id, call.opened, 1, page.seconds)
                ctx.result.charge(call.peer.status.pool, call.take_seconds(number))
                return page

    def _encode_early(self, page: LoadedMedia, ctx: RequestContext) -> None:
        """A failure is ignored, since the LM replica's own request for the units will meet it."""
        provider = EmbeddingProvider(self._pipeline.coordinator, [(page.hashes, page.units)], ctx)
        task = asyncio.create_task(provider.ensure(page.hashes))
        ctx.until_prefill.callback(discard, task)

    async def close(self) -> None:
        await self._inspector.close()


def _unit_bytes(file: InspectedFile) -> int:
    """Estimates the memory that a file's units take."""
    if not file.plans:
        return 2 * file.pages[0][1].frames
    return sum(3 * math.prod(plan.size) * max(1, len(plan.frames)) for plan in file.plans)
