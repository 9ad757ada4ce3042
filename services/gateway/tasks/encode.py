"""Encodes files ahead of their use."""

import asyncio
from collections.abc import Sequence

from triptych.connectors import codec
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.media.loader import LoadedMedia
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import EmbeddingProvider, EncodeCoordinator
from triptych.services.gateway.request.errors import internal


async def encode_media(
    media: Sequence[LoadedMedia],
    with_embeddings: bool,
    coordinator: EncodeCoordinator,
    ctx: RequestContext,
) -> api.EncodeResponse:
    provider = EmbeddingProvider(coordinator, [(file.hashes, file.units) for file in media], ctx)
    response, usage = api.EncodeResponse(), ctx.result.usage
    usage.media_units = sum(len(file.hashes) for file in media)
    hashes = list(dict.fromkeys(mm_hash for file in media for mm_hash in file.hashes))
    await provider.ensure(hashes, False, lambda *_: None)
    for file in media:
        encoded = response.media.add(handle=file.handle.write(), info=file.info)
        for mm_hash in file.hashes if with_embeddings else ():
            tensor = await _fetch(mm_hash, provider, coordinator)
            ctx.ticket.reserve(ctx.ticket.bytes + len(tensor.data))
            encoded.embeddings.append(tensor)
    response.usage.CopyFrom(usage)
    return response


async def _fetch(
    mm_hash: bytes, provider: EmbeddingProvider, coordinator: EncodeCoordinator
) -> api.Tensor:
    """From the store, or else straight from an encoder."""
    for again in (False, True):
        entries = [b"" if again else await coordinator.ec.pull(mm_hash) or b""]
        if again:
            await provider.ensure([mm_hash], True, lambda _, entry: entries.append(entry))  # noqa: B023
        try:
            array = await asyncio.to_thread(codec.decode_array, mm_hash, entries[-1], "embedding")
        except codec.BadEntryError:
            continue
        return api.Tensor(shape=array.shape, data=array.tobytes())
    raise internal("an embedding never arrived whole")
