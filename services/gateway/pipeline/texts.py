"""Has the encoders turn tokenised texts into rows, which come straight back, unstored."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.connectors import codec
from triptych.runners.interface.media import UnitData
from triptych.runners.models.pooling.units import Text, pack_texts
from triptych.services.gateway.pipeline import embeddings
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.request.errors import invalid

MAX_TEXTS = 2048
# A unit of this many tokens fills an encoder's threads, and is small enough to spread the work.
GROUP_TOKENS = 512


def check_count(field: str, count: int) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise invalid(field, f"must be 1 to {MAX_TEXTS} texts, not {count}")


def group_into_units(texts: Iterable[Text]) -> list[UnitData]:
    units: list[UnitData] = []
    group: list[Text] = []
    for text in texts:
        group.append(text)
        if sum(map(len, group)) >= GROUP_TOKENS:
            units.append(pack_texts(group))
            group = []
    return [*units, pack_texts(group)] if group else units


async def encode_texts(
    units: Sequence[UnitData], coordinator: embeddings.EncodeCoordinator, ctx: RequestContext
) -> NDArray[np.float32]:
    """Returns a row for each text of the units, and counts their tokens in the request's usage."""
    hashes, sources = embeddings.hash_units(units, ctx.mm_hasher)
    provider = embeddings.EmbeddingProvider(coordinator, [(hashes, sources)], ctx)
    entries = await provider.encode_directly(hashes)
    ctx.result.usage.prompt_tokens = sum(unit.shape[0] for unit in units)
    return np.concatenate([codec.decode_array(key, entries[key]) for key in hashes])
