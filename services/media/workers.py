"""Runs decoders in kept processes, so that a file that crashes or hangs one fails alone.

A worker maps the file, and writes each picture to a window of shared memory. So neither passes
through a socket, and no decoder holds the GIL of a process that serves requests.
"""

import atexit
import contextlib
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from triptych.services.media.errors import MediaError
from triptych.services.runtime.machine import usable_cores

P = ParamSpec("P")
T = TypeVar("T")
MappedFile = mmap.mmap | bytes

KEPT_WINDOW_BYTES = 64 << 20  # A picture of 16 megapixels. A larger window is emptied after use.
KEPT_WORKERS = max(8, usable_cores())
# A job that lasts this long starts a spare worker, so that the next file need not wait for one.
LONG_JOB_SECONDS = 1
CRASHED = "the file is damaged, or takes too much time or memory to decode"


@dataclass(frozen=True)
class PictureInWindow:
    """Says that the window begins with a picture of this shape."""

    shape: tuple[int, ...]


def _unnamed_file() -> IO[bytes]:
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("triptych-media"), "r+b")
    return tempfile.TemporaryFile()


class SharedFile:
    """One copy of a user's file, which any number of workers can map. It ends with this object."""

    def __init__(self, data: bytes) -> None:
        self.file = _unnamed_file()
        self.file.write(data)
        self.file.flush()

    def __del__(self) -> None:
        self.file.close()


class _Worker:
    """A process that runs worker_main.py. It exits when its connection closes."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._window_file = _unnamed_file()
        self._window: MappedFile = b""
        descriptors = theirs.fileno(), self._window_file.fileno()
        module = f"{__package__}.worker_main"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=descriptors,
                process_group=0,
            )

    def start(self, job: Callable[..., Any], file: SharedFile, arguments: object) -> None:
        self._connection.send((job, arguments))
        send_handle(self._connection, file.file.fileno(), self.process.pid)

    def receive(self) -> Any:
        result = self._connection.recv()
        if not isinstance(result, PictureInWindow):
            return result
        size = int(np.prod(result.shape))
        if len(self._window) < size:
            self._window = mmap.mmap(self._window_file.fileno(), 0)
        return np.frombuffer(self._window, np.uint8, size).reshape(result.shape)

    def resume(self, wants_more: bool) -> None:
        self._connection.send(wants_more)

    def trim_window(self) -> None:
        if len(self._window) > KEPT_WINDOW_BYTES and sys.platform == "linux":
            assert isinstance(self._window, mmap.mmap)
            self._window.madvise(mmap.MADV_REMOVE, KEPT_WINDOW_BYTES)

    def end(self) -> int:
        self.process.kill()
        self._connection.close()
        self._window_file.close()
        return self.process.wait()


_idle: list[_Worker] = []  # All services of a process share these. Their threads bound the number.


def prestart() -> None:
    """Starts a worker, so that the first file need not wait for its imports."""
    if not _idle:
        _idle.append(_Worker())


@atexit.register
def _end_idle() -> None:
    while _idle:
        _idle.pop().end()


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        worker = _idle.pop()
        while worker.process.poll() is not None:
            worker.end()
            worker = _idle.pop()
        return worker
    return _Worker()


def _results(
    job: Callable[..., Any], file: SharedFile, arguments: object
) -> Generator[Any, None, None]:
    worker = _take_worker()
    started = time.monotonic()
    try:
        worker.start(job, file, arguments)
        result = worker.receive()
        while not isinstance(result, Exception):
            if time.monotonic() - started > LONG_JOB_SECONDS:
                prestart()
            try:
                yield result
            except GeneratorExit:
                with contextlib.suppress(OSError):
                    worker.resume(False)
                break
            worker.resume(True)
            result = worker.receive()
    except (EOFError, OSError):
        status = worker.end()
        if status > 0:
            raise RuntimeError(f"a decoder's process exited with status {status}") from None
        raise MediaError(CRASHED) from None
    worker.trim_window()
    if len(_idle) < KEPT_WORKERS:
        _idle.append(worker)
    else:
        worker.end()
    if isinstance(result, Exception) and not isinstance(result, StopIteration):
        raise result


def stream(
    job: Callable[Concatenate[MappedFile, P], Iterator[Any]],
    file: SharedFile,
    *arguments: P.args,
    **keywords: P.kwargs,
) -> contextlib.AbstractContextManager[Iterator[Any]]:
    """Gives what a generator yields in a worker. Raises MediaError.

    A picture comes as Pixels, which are valid only until the next one is asked for.
    """
    return contextlib.closing(_results(job, file, (arguments, keywords)))


def call(
    job: Callable[Concatenate[MappedFile, P], Iterator[T]],
    file: SharedFile,
    *arguments: P.args,
    **keywords: P.kwargs,
) -> list[T]:
    """Returns all that a generator yields in a worker, other than pictures. Raises MediaError."""
    return list(_results(job, file, (arguments, keywords)))
