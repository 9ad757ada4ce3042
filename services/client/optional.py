"""What the client uses of NumPy and Pillow. Installed alone, it brings neither."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

    Array = NDArray[np.float32]
    PilImage = Image
else:
    Array = Any
    try:
        from PIL.Image import Image as PilImage
    except ModuleNotFoundError:

        class PilImage:
            """Without Pillow, no value is a PIL image."""


def _numpy() -> ModuleType:
    try:
        import numpy
    except ModuleNotFoundError:
        cause = "embeddings are returned as NumPy arrays; run: pip install numpy"
        raise ModuleNotFoundError(cause, name="numpy") from None
    return numpy


def float_array(values: Sequence[Any]) -> Array:
    return cast(Array, _numpy().array(values, "float32"))


def unpack_array(data: bytes, shape: Sequence[int]) -> Array:
    return cast(Array, _numpy().frombuffer(data, "<f4").reshape(shape))
