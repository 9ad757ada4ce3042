"""Says how far a download of weights is.

It reads the sizes of files in the hub's cache. So it works with any of the hub's protocols, and
while this process only waits for another that is fetching the same file.
"""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

log = logging.getLogger(__name__)

POLL_SECONDS = 1
# A new line comes once this much more has arrived, or this much time has passed.
STEP_PERCENT = 5
STEP_SECONDS = 30

# It gets a phrase such as "downloading a/b: 35% of 16.1 GB", and "" at the end, on any thread.
Listener = Callable[[str], object]


def _log(phrase: str) -> None:
    if phrase and not sys.stderr.isatty():  # On a terminal, the hub's client draws bars.
        log.info("%s.", phrase[0].upper() + phrase[1:])


_listener: ContextVar[Listener] = ContextVar("download listener", default=_log)


@contextlib.contextmanager
def reporting_downloads(listener: Listener) -> Iterator[None]:
    """Sends the progress of the block's downloads to `listener`, and not to the log."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def watching(name: str, blobs: Path, sizes: Mapping[str, int]) -> Iterator[None]:
    """Reports on the files that the block downloads to `blobs`. `sizes` has them by ETag."""
    listener = _listener.get()
    total = max(1, sum(sizes.values()))
    whole = f"{total / 1e9:.1f} GB" if total >= 1e9 else f"{max(1, total / 1e6):.0f} MB"
    ended = threading.Event()

    def report() -> None:
        told_percent = -STEP_PERCENT
        told_at = 0.0
        while True:
            arrived = sum(min(size, _bytes_on_disk(blobs, etag)) for etag, size in sizes.items())
            percent = 100 * arrived // total
            if percent >= told_percent + STEP_PERCENT or time.monotonic() > told_at + STEP_SECONDS:
                listener(f"downloading {name}: {percent}% of {whole}")
                told_percent = percent
                told_at = time.monotonic()
            if ended.wait(POLL_SECONDS):
                return

    thread = threading.Thread(target=report, name="download-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        listener("")


def _bytes_on_disk(blobs: Path, etag: str) -> int:
    """Of several partial files, all but the newest were left by processes that were killed."""
    with contextlib.suppress(OSError):
        return (blobs / etag).stat().st_size
    with contextlib.suppress(OSError, ValueError):
        partials = [path.stat() for path in blobs.glob(f"{etag}*.incomplete")]
        newest = max(partials, key=lambda stat: stat.st_mtime_ns)
        return min(newest.st_size, 512 * newest.st_blocks)  # The file may have holes.
    return 0
