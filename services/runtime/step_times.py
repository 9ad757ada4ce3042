"""How long a replica's steps have taken, by their size. The cost model is fitted to these."""

from typing import NamedTuple

# A class's mean follows its last steps, about so many, since a machine's speed can change.
MEMORY_STEPS = 32
MAX_CLASSES = 256  # The class that was seen longest ago makes room.


class StepSample(NamedTuple):
    """The mean of some steps of about the same size."""

    # For an LM: rows, sampled rows, keys that decodes read, and keys that prefill rows read.
    # For an encoder: units, the rows of their embeddings, and the sum of each one's rows squared.
    size: tuple[float, ...]
    seconds: float
    steps: int


class StepTimes:
    """Sorts steps into classes, by the powers of two of their sizes. One thread may add to it."""

    def __init__(self) -> None:
        # Each value has the count of steps, their mean seconds, and their mean size.
        self._classes: dict[tuple[int, ...], list[float]] = {}

    def add(self, size: tuple[int, ...], seconds: float) -> None:
        key = tuple(map(int.bit_length, size))
        count, *means = self._classes.pop(key, None) or [0, seconds, *size]
        count = min(count + 1, MEMORY_STEPS)
        moved = [
            old + (new - old) / count for old, new in zip(means, (seconds, *size), strict=True)
        ]
        self._classes[key] = [count, *moved]
        if len(self._classes) > MAX_CLASSES:
            del self._classes[next(iter(self._classes))]

    def samples(self) -> list[StepSample]:
        """Any thread may call it."""
        classes = self._classes.copy().values()
        return [StepSample(tuple(size), seconds, int(count)) for count, seconds, *size in classes]

    def clear(self) -> None:
        self._classes.clear()
