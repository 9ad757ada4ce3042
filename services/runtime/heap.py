"""Keeps Python's cycle collector away from what a process loads at its start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def freezing_gc() -> Iterator[None]:
    """Imports make millions of objects that never die. Tracing them slows the start,
    and would later pause every stream at each full collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
