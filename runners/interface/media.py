"""How a model family plans a media file and splits it into units. It imports no torch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from numpy import uint8
    from numpy.typing import NDArray

# A picture as [height, width, 3] in RGB. It may have a fourth channel, which means nothing.
Pixels: TypeAlias = "NDArray[uint8]"


class Modality(StrEnum):
    IMAGE = "image"
    VIDEO = "video"
    AUDIO = "audio"


@dataclass(frozen=True)
class MediaMetadata:
    """The size and length of a media file. A video's frames count as evenly spaced.

    Sound has no width or height, and its frames are its samples at the model's own rate.
    """

    kind: Modality
    width: int
    height: int
    frames: int = 1
    seconds: float = 0.0


@dataclass(frozen=True)
class ProcessingOptions:
    """A request's MediaOptions for one file. A 0 leaves the choice to the model."""

    low_detail: bool = False
    min_pixels: int = 0
    max_pixels: int = 0
    longest_edge: int = 0
    num_frames: int = 0
    fps: float = 0.0
    # Caps from the config, which also limit the model's own choices.
    most_pixels: int = 1 << 30
    most_frames: int = 1 << 16


@dataclass(frozen=True)
class MediaPlan:
    """How a file will be cut into units, and how it will stand in the prompt."""

    kind: Modality
    size: tuple[int, int]  # The width and height that the model sees.
    text: str  # The file's placeholder tokens, and any text around them.
    # For each unit: the range of those placeholders that read it, and its embedding's rows.
    units: Sequence[tuple[int, int, int]]
    layout: tuple[int, ...] = ()  # Only the family's ModelState reads this.
    frames: Sequence[int] = ()  # The indices of the frames to take from a video, ascending.
    resized: tuple[int, int] = (0, 0)  # The size on the way to `size`, if there is one.
    samples: Sequence[int] = ()  # How many of a sound's samples each unit has.
    bidirectional: bool = False  # See Unit.bidirectional.

    @property
    def tokens(self) -> int:
        return self.units[-1][1]


def consecutive_units(count: int, rows: int) -> list[tuple[int, int, int]]:
    """Returns MediaPlan.units for embeddings that each replace one run of placeholders."""
    edges = range(0, (count + 1) * rows, rows)
    return [(start, end, rows) for start, end in itertools.pairwise(edges)]


def sound_plan(
    metadata: MediaMetadata,
    most_samples: int,
    rows_of: Callable[[int], int],
    text_of: Callable[[int], str],
) -> MediaPlan:
    """Plans a sound as units of equal length. `rows_of` counts the rows for a unit's samples, and
    `text_of` gives the prompt's text for the rows of all units."""
    count = -(-metadata.frames // most_samples)
    samples = [(metadata.frames + index) // count for index in range(count)]
    edges = list(itertools.accumulate(map(rows_of, samples), initial=0))
    units = [(start, end, end - start) for start, end in itertools.pairwise(edges)]
    return MediaPlan(metadata.kind, (0, 0), text_of(edges[-1]), units, samples=samples)


@dataclass(frozen=True)
class UnitData:
    """A unit's content, as unsigned bytes."""

    data: bytes | memoryview
    shape: tuple[int, ...]


class EncoderSpec(Protocol):
    """The shapes of unit that a model family's encoder takes."""

    # The version changes whenever the same unit would get another embedding from the same weights.
    version: str
    typical_shape: tuple[int, ...]

    def patches(self, shape: tuple[int, ...]) -> int:
        """The rows that a unit takes in the tower; 0 if no unit has this shape."""


class MediaProcessor(EncoderSpec, Protocol):
    """A model family's preprocessing of a chat's media. Gateways plan, and encoders make units."""

    # What the chat template writes for each supported modality. A plan's text replaces it.
    markers: Mapping[Modality, str]
    placeholders: tuple[str, ...]  # The special tokens that stand for embeddings.
    options: tuple[str, ...]  # The fields of ProcessingOptions that a request may set.
    sampling_rate: int = 16_000  # Of sound, whose units are mono little-endian int16.
    # The most that the model's own defaults keep of a file, where that can be a great deal.
    default_pixels: int = 0
    default_frames: int = 0

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan: ...

    def place(
        self, plan: MediaPlan, positions: Sequence[int]
    ) -> tuple[Sequence[tuple[Any, ...]], tuple[int, ...]]:
        """Returns each Unit's other fields, and the item's layout, from placeholder positions."""
        spans = [
            (positions[first], positions[end - 1] + 1, rows, plan.bidirectional)
            for first, end, rows in plan.units
        ]
        return spans, plan.layout

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        """The units of one picture, or of the plan's frames. It keeps no picture past the next."""
