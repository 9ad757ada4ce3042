"""Has the encoders turn tokenised texts into rows, which come straight back, unstored."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from triptych.connectors import codec
from triptych.runners.interface.media import UnitData
from triptych.runners.models.pooling.units import Text, pack_texts
from triptych.services.gateway.pipeline import embeddings
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.generation import Pipeline
from triptych.services.gateway.request.errors import invalid

MAX_TEXTS = 2048
# A unit of this many tokens fills an encoder's threads, and is small enough to spread the work.
GROUP_TOKENS = 512
# A request of this size with its answer, such as a search query, does not wait for a thread.
SMALL_REQUEST_BYTES = 9 << 10


def check_count(field: str, count: int) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise invalid(field, f"must be 1 to {MAX_TEXTS} texts, not {count}")


def group_into_units(texts: Iterable[Text]) -> Iterator[UnitData]:
    group: list[Text] = []
    tokens = 0
    for text in texts:
        group.append(text)
        tokens += len(text)
        if tokens >= GROUP_TOKENS:
            yield pack_texts(group)
            group = []
            tokens = 0
    if group:
        yield pack_texts(group)


async def encode_texts(
    texts: Iterable[Text], pipeline: Pipeline, ctx: RequestContext
) -> NDArray[np.float32]:
    """Returns a row for each text, and counts their tokens in the request's usage.

    `texts` may tokenize as it goes: unless the request is small, it is read on a thread.
    """
    hashed = (
        embeddings.hash_unit(unit, unit.shape[0], ctx.mm_hasher) for unit in group_into_units(texts)
    )
    is_small = 0 < ctx.ticket.bytes <= SMALL_REQUEST_BYTES
    files = list(hashed) if is_small else await pipeline.threads.collect(hashed, ctx)
    hashes = [mm_hash for [mm_hash], _ in files]
    provider = embeddings.EmbeddingProvider(pipeline.coordinator, files, ctx)
    entries = await provider.encode_directly(hashes)
    ctx.result.usage.prompt_tokens = sum(unit.tokens for _, [unit] in files)

    def read_rows() -> NDArray[np.float32]:
        return np.concatenate([codec.decode_array(key, entries[key]) for key in hashes])

    return read_rows() if len(hashes) == 1 else await pipeline.threads.run(read_rows, ctx)
