"""Turns a file into units: a worker process decodes it, and a thread here resizes and hashes."""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from triptych.runners.interface import media
from triptych.services.media import documents, jobs, workers
from triptych.services.media.audio import check_sound
from triptych.services.media.decode_job import DecodeJob
from triptych.services.runtime.budget import Budget
from triptych.services.runtime.identity import content_digest
from triptych.services.runtime.tasks import discard

MAX_RUN_PAGES = 8  # A worker opens a file once for this many pages. Then other files get a turn.
SOUND_WINDOW_SECONDS = 30

# Each page's size and units. A page's units must be taken before the next page is.
_Pages = Generator[tuple[media.MediaMetadata, Iterable[media.UnitData]], None, None]


@dataclass(frozen=True)
class DecodedPage:
    facts: media.MediaMetadata
    units: list[tuple[bytes, media.UnitData]]  # Each with its content digest.
    seconds: float


@dataclass(frozen=True)
class _File:
    shared: workers.SharedFile
    is_pdf: bool
    job: DecodeJob
    unwanted: threading.Event


class FileDecoder:
    """Decodes files in order of arrival, and a file's pages side by side."""

    def __init__(self, processor: media.MediaProcessor, pool: Executor, threads: int) -> None:
        self._threads = threads
        self._processor = processor
        self._pool = pool
        # The pictures that are being decoded have no more pixels, together, than one may have.
        self._pixels = Budget(0)

    async def pages(self, data: bytes, job: DecodeJob) -> AsyncGenerator[DecodedPage, None]:
        """Yields the job's pages in order. Raises MediaError."""
        shared = await asyncio.to_thread(workers.SharedFile, data)
        file = _File(shared, documents.is_pdf(data), job, threading.Event())
        self._pixels.total = job.limits.pixels
        waiting = deque(self._runs(job.pages))
        running = deque[asyncio.Task[list[DecodedPage]]]()
        try:
            while waiting or running:
                while waiting and len(running) < self._threads:
                    running.append(asyncio.create_task(self._run(file, waiting.popleft())))
                for page in await running[0]:
                    yield page
                running.popleft()
        finally:
            file.unwanted.set()
            for task in running:
                discard(task)

    def _runs(self, pages: Sequence[jobs.Page]) -> Iterator[Sequence[jobs.Page]]:
        """The first page goes alone, so that its encoding starts soon."""
        length = min(MAX_RUN_PAGES, math.ceil(len(pages) / self._threads))
        yield pages[:1]
        for start in range(1, len(pages), length):
            yield pages[start : start + length]

    async def _run(self, file: _File, pages: Sequence[jobs.Page]) -> list[DecodedPage]:
        loop = asyncio.get_running_loop()
        async with self._pixels.holding(max(size.width * size.height for _, size in pages)):
            return await loop.run_in_executor(self._pool, self._decode, file, pages)

    def _decode(self, file: _File, pages: Sequence[jobs.Page]) -> list[DecodedPage]:
        read = {
            media.Modality.IMAGE: self._pictures,
            media.Modality.VIDEO: self._video,
            media.Modality.AUDIO: self._sound,
        }[pages[0][1].kind]
        decoded = []
        started = time.monotonic()
        with contextlib.closing(read(file, pages)) as results:
            for facts, units in results:
                hashed = []
                for unit in units:
                    if file.unwanted.is_set():
                        return []
                    hashed.append((content_digest(unit), unit))
                decoded.append(DecodedPage(facts, hashed, time.monotonic() - started))
                started = time.monotonic()
        return decoded

    def _pictures(self, file: _File, pages: Sequence[jobs.Page]) -> _Pages:
        pictures = documents.read_pages(file.shared, file.is_pdf, pages, file.job.limits)
        with contextlib.closing(pictures):
            for pixels in pictures:
                height, width, _ = pixels.shape
                facts = media.MediaMetadata(media.Modality.IMAGE, width, height)
                plan = self._processor.plan(facts, file.job.options)
                yield facts, self._processor.split_into_units([pixels], plan)

    def _video(self, file: _File, pages: Sequence[jobs.Page]) -> _Pages:
        [(_, facts)] = pages
        plan = self._processor.plan(facts, file.job.options)
        with workers.stream(jobs.video_frames, file.shared, plan.frames, file.job.limits) as frames:
            yield facts, self._processor.split_into_units(frames, plan)

    def _sound(self, file: _File, pages: Sequence[jobs.Page]) -> _Pages:
        """Counts the samples as it goes, since headers are often wrong."""
        job = file.job
        rate = self._processor.sampling_rate
        facts = media.MediaMetadata(media.Modality.AUDIO, 0, 0, frames=0)
        kept = []
        length = SOUND_WINDOW_SECONDS * rate
        most = job.max_tokens or math.inf
        with workers.stream(jobs.sound_windows, file.shared, rate, length, job.limits) as windows:
            for window in windows:
                samples = facts.frames + len(window)
                facts = replace(facts, frames=samples, seconds=samples / rate)
                plan = self._processor.plan(facts, job.options)
                if plan.tokens <= 2 * most:  # By rounding, more samples may take fewer tokens.
                    kept.append(window)
        check_sound(facts, rate, job.limits)
        if plan.tokens > most:
            yield facts, ()
            return
        whole = np.concatenate(kept, dtype="<i2")
        parts = np.split(whole, np.cumsum(plan.samples[:-1], dtype=int))
        yield facts, (media.UnitData(part.view(np.uint8).data, (len(part), 2)) for part in parts)
