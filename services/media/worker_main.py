"""The process in which decoders run. workers.py is its other end.

It runs one generator at a time. It sends each result and waits to be asked for the next, and sends
the exception that ends the generator: StopIteration if all went well.
"""

import contextlib
import mmap
import os
import resource
import signal
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy as np
from PIL import Image

from triptych.connectors.background import DECODING_NICENESS
from triptych.services.media import jobs  # noqa: F401  Imported before the first file comes.
from triptych.services.media.errors import MediaError
from triptych.services.media.workers import CRASHED, MappedFile, PictureInWindow
from triptych.services.runtime.heap import keep_freed_memory

MAX_SECONDS = 300  # Of processor time for one result. A frame may follow hours of others.


class Window:
    """The shared memory that pictures are written to. It grows to hold the largest."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._memory: MappedFile = b""

    def write(self, picture: Image.Image | np.ndarray) -> PictureInWindow:
        if isinstance(picture, np.ndarray):
            self._array(picture.shape)[:] = picture
            return PictureInWindow(picture.shape)
        # Pillow keeps four bytes a pixel. Copying those is ten times as fast as packing three.
        shape = picture.height, picture.width, 4
        target = Image.frombuffer("RGBX", picture.size, self._array(shape), "raw", "RGBX", 0, 1)
        target.im.paste(picture.im, (0, 0, *picture.size))
        return PictureInWindow(shape)

    def _array(self, shape: tuple[int, ...]) -> np.ndarray:
        size = int(np.prod(shape))
        if len(self._memory) < size:
            os.ftruncate(self._descriptor, size)
            self._memory = mmap.mmap(self._descriptor, size)
        return np.frombuffer(self._memory, np.uint8, size).reshape(shape)


def _receive_file(connection: Connection) -> MappedFile:
    with os.fdopen(recv_handle(connection), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) if size else b""


def _next_message(results: Iterator[Any], window: Window) -> object:
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # Its signal ends the process.
    try:
        result = next(results)
        is_picture = isinstance(result, Image.Image) or getattr(result, "ndim", 0) == 3
        return window.write(result) if is_picture else result
    except (StopIteration, MediaError) as end:
        return end
    except MemoryError:
        return MediaError(CRASHED)
    except Exception:
        return RuntimeError(f"a decoder failed: {traceback.format_exc()}")


def _run_job(connection: Connection, window: Window) -> None:
    job, (arguments, keywords) = connection.recv()
    with contextlib.closing(job(_receive_file(connection), *arguments, **keywords)) as results:
        while True:
            connection.send(message := _next_message(results, window))
            if isinstance(message, Exception) or not connection.recv():
                return


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    window = Window(int(sys.argv[2]))
    os.nice(DECODING_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold users' files.
    keep_freed_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _run_job(connection, window)


if __name__ == "__main__":
    main()
