"""Answers Encode: has files' units encoded and stored, and returns a handle for each file."""

import asyncio
import contextlib
from collections.abc import Sequence

from triptych.connectors import codec
from triptych.connectors.ec import EcConnector
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import EmbeddingProvider
from triptych.services.gateway.pipeline.generation import Pipeline
from triptych.services.gateway.pipeline.media_loader import LoadedMedia
from triptych.services.gateway.request.errors import internal


async def encode_media(
    media: Sequence[LoadedMedia], with_embeddings: bool, pipeline: Pipeline, ctx: RequestContext
) -> api.EncodeResponse:
    files = [(file.hashes, file.units) for file in media]
    provider = EmbeddingProvider(pipeline.coordinator, files, ctx)
    hashes = [mm_hash for file in media for mm_hash in file.hashes]
    ctx.result.usage.media_units = len(hashes)
    await provider.store(hashes)
    response = api.EncodeResponse()
    for file in media:
        encoded = response.media.add(handle=file.handle.serialize(), info=file.info)
        for mm_hash in file.hashes if with_embeddings else ():
            tensor = await _get_tensor(mm_hash, pipeline.coordinator.ec, provider)
            ctx.ticket.reserve(ctx.ticket.bytes + len(tensor.data))
            encoded.embeddings.append(tensor)
    response.usage.CopyFrom(ctx.result.usage)
    return response


async def _get_tensor(mm_hash: bytes, ec: EcConnector, provider: EmbeddingProvider) -> api.Tensor:
    """Reads a unit's embedding from the store, or else gets it straight from an encoder."""
    entry = await ec.pull(mm_hash) or b""
    with contextlib.suppress(codec.BadEntryError):
        return await _to_tensor(mm_hash, entry)
    entries = await provider.encode_directly([mm_hash])
    with contextlib.suppress(codec.BadEntryError):
        return await _to_tensor(mm_hash, entries[mm_hash])
    raise internal("an embedding never arrived whole")


async def _to_tensor(mm_hash: bytes, entry: bytes) -> api.Tensor:
    array = await asyncio.to_thread(codec.decode_array, mm_hash, entry)
    return api.Tensor(shape=array.shape, data=array.tobytes())
