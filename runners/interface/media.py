"""How a family describes its way with media files. Imports no torch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


class Modality(StrEnum):
    IMAGE = "image"
    VIDEO = "video"


@dataclass(frozen=True)
class MediaMetadata:
    """All that a plan needs of a file. A video's frames count as evenly spaced."""

    kind: Modality
    width: int
    height: int
    frames: int = 1
    seconds: float = 0.0


@dataclass(frozen=True)
class ProcessingOptions:
    """As in the API's MediaOptions, with 0 for the model's own choice."""

    low_detail: bool = False
    min_pixels: int = 0
    max_pixels: int = 0
    longest_edge: int = 0
    num_frames: int = 0
    fps: float = 0.0
    # The operator's caps, which also hold the model's own choices.
    most_pixels: int = 1 << 30
    most_frames: int = 1 << 16


@dataclass(frozen=True)
class MediaPlan:
    """How a file will be cut into units, and how it will stand in the prompt."""

    kind: Modality
    size: tuple[int, int]  # The width and height that the model sees.
    text: str  # Its placeholders, and any text around them.
    # For each unit: the range of those placeholders that read it, and its embedding's rows.
    units: Sequence[tuple[int, int, int]]
    layout: tuple[int, ...] = ()  # For the family's ModelState.
    frames: Sequence[int] = ()  # Those to take from a video, ascending.
    resized: tuple[int, int] = (0, 0)  # The size on the way to `size`, if there is one.

    @property
    def tokens(self) -> int:
        return self.units[-1][1]


def consecutive_units(count: int, rows: int) -> list[tuple[int, int, int]]:
    """Plan.units, for embeddings that each replace one run of placeholders."""
    edges = range(0, (count + 1) * rows, rows)
    return [(start, end, rows) for start, end in itertools.pairwise(edges)]


@dataclass(frozen=True)
class UnitData:
    """A unit's content, as unsigned bytes."""

    data: bytes
    shape: tuple[int, ...]


class EncoderSpec(Protocol):
    """What an encoder needs of a family."""

    # Changes whenever the same unit would get another embedding from the same weights.
    version: str
    typical_shape: tuple[int, ...]

    def patches(self, shape: tuple[int, ...]) -> int:
        """The rows that a unit takes in the tower; 0 if no unit has this shape."""


class MediaProcessor(EncoderSpec, Protocol):
    """What a gateway needs of a family, for pictures and video."""

    # For each kind that it takes: what the chat template writes, which a plan's text replaces.
    markers: Mapping[Modality, str]
    placeholders: tuple[str, ...]  # The special tokens that stand for embeddings.
    options: tuple[str, ...]  # The fields of Options that a request may set.

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan: ...

    def place(
        self, plan: MediaPlan, positions: Sequence[int]
    ) -> tuple[Sequence[tuple[int, int, int]], tuple[int, ...]]:
        """Given where its placeholders are: each unit's span and rows, and the item's layout."""
        spans = [
            (positions[first], positions[end - 1] + 1, rows) for first, end, rows in plan.units
        ]
        return spans, plan.layout

    def split_into_units(self, pictures: Iterable[Image], plan: MediaPlan) -> Iterator[UnitData]:
        """The units of one RGB picture, or of the plan's frames."""
