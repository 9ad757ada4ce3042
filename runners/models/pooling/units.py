"""How tokenised texts travel to an encoder, several to a unit. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from triptych.runners.interface.media import EncoderSpec, UnitData

# `starts` marks a text's first token, and `unpooled` a token that its embedding leaves out.
TOKEN = np.dtype([("id", "<i4"), ("type", "u1"), ("starts", "?"), ("unpooled", "?")])

Text = NDArray[np.void]  # A TOKEN for each position.


def make_text(ids: Sequence[int], types: Sequence[int] | int = 0, unpooled: int = 0) -> Text:
    """The first `unpooled` tokens are left out of pooling, though never the last token."""
    text = np.zeros(len(ids), TOKEN)
    text["id"] = ids
    text["type"] = types
    text["starts"][0] = text["unpooled"][: min(unpooled, len(ids) - 1)] = True
    return text


def pack_texts(texts: Sequence[Text]) -> UnitData:
    tokens = np.concatenate(texts)
    return UnitData(tokens.tobytes(), (len(tokens), TOKEN.itemsize))


def unpack_texts(unit: bytes) -> list[Text]:
    tokens = np.frombuffer(unit, TOKEN)
    return np.split(tokens, np.flatnonzero(tokens["starts"][1:]) + 1)


@dataclass
class TextUnitSpec(EncoderSpec):
    """The units of `pack_texts`. A unit's embedding has a row for each of its texts."""

    version: str
    typical_shape: tuple[int, ...] = (16, TOKEN.itemsize)

    def patches(self, shape: tuple[int, ...]) -> int:
        return shape[0] if shape[1:] == (TOKEN.itemsize,) else 0
