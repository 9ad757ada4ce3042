"""Decodes a recording that is to be transcribed.

Its reader may take an hour over it. So the windows are spooled, and keep neither a worker nor much
memory for that long.
"""

import asyncio
import itertools
import os
import threading
import time
from collections.abc import AsyncGenerator
from tempfile import SpooledTemporaryFile

from triptych.protos.internal.encoder_pb2 import RecordingRequest
from triptych.services.config.settings import Limits
from triptych.services.encoder.decoding_threads import DecodingThreads
from triptych.services.lm_protocol.wire import read_share
from triptych.services.media import jobs, workers
from triptych.services.runtime.tasks import discard

MEMORY_BYTES = 8 << 20  # About four minutes. A longer recording goes to a temporary file.
BYTE_SECONDS = 1e-6  # A guess at the time that decoding takes, for each byte of a file.


class SpooledRecording:
    def __init__(self, request: RecordingRequest) -> None:
        self.seconds = 0.0  # The time that decoding has taken, once it has ended.
        self._request = request
        self._spool = SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115  `windows` closes it.
        self._lock = threading.Lock()  # For the spool's position.
        self._sizes = asyncio.Queue[int]()  # Of each window that is spooled, and then 0.
        self._loop = asyncio.get_running_loop()

    async def windows(self, threads: DecodingThreads) -> AsyncGenerator[bytes, None]:
        """Yields each window's samples as soon as they are decoded. Raises MediaError."""
        file_bytes = len(self._request.file)
        share = read_share(self._request.share)
        filling = asyncio.create_task(
            threads.for_recording(file_bytes).run(self._fill, share, file_bytes * BYTE_SECONDS)
        )
        filling.add_done_callback(lambda _: self._sizes.put_nowait(0))
        try:
            offset = 0
            while size := await self._sizes.get():
                yield await asyncio.to_thread(self._read, offset, size)
                offset += size
            await filling
        finally:
            discard(filling)
            with self._lock:
                self._spool.close()

    def _fill(self) -> None:
        request = self._request
        started = time.monotonic()
        file = workers.SharedFile(request.file)
        limits = Limits(media_seconds=request.max_seconds)
        with workers.stream(
            jobs.sound_windows, file, request.rate, request.window_samples, limits
        ) as windows:
            for window in itertools.islice(windows, request.skipped_windows, None):
                with self._lock:
                    if self._spool.closed:
                        return
                    self._spool.seek(0, os.SEEK_END)
                    size = self._spool.write(window.astype("<i2").tobytes())
                self._loop.call_soon_threadsafe(self._sizes.put_nowait, size)
        self.seconds = time.monotonic() - started

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._spool.seek(offset)
            return self._spool.read(size)
