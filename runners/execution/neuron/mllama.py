"""What the Neuron runners read of Mllama's preprocessing, since the SDK takes its pixels."""

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class TileCanvas(Protocol):
    """A media processor that lays each picture on a grid of square tiles."""

    image_options: dict[str, Any]
    tile: int  # The side of a tile, in pixels.
    tiles: int  # The most tiles in a picture.
    tile_rows: int  # The embedding's rows for each tile.
