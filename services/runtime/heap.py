"""Keeps Python's cycle collector away from what a process loads at its start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def freezing_gc() -> Iterator[None]:
    """Exempts all that the block creates from garbage collection. Imports make millions of objects
    that never die, and tracing them would pause every stream at each full collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
