"""Encodes files ahead of their use."""

import asyncio
from collections.abc import Sequence

from triptych.connectors import codec
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.encodings import Encodings, Supply
from triptych.services.gateway.errors import internal
from triptych.services.gateway.media.reader import Media
from triptych.services.gateway.scope import Scope


async def encode_ahead(
    media: Sequence[Media], with_embeddings: bool, encodings: Encodings, scope: Scope
) -> api.EncodeResponse:
    supply = Supply(encodings, [(file.hashes, file.units) for file in media], scope)
    response, usage = api.EncodeResponse(), scope.timeline.usage
    usage.media_units = sum(len(file.hashes) for file in media)
    hashes = list(dict.fromkeys(mm_hash for file in media for mm_hash in file.hashes))
    await supply.ensure(hashes, False, lambda *_: None)
    for file in media:
        encoded = response.media.add(handle=file.handle.write(), info=file.info)
        for mm_hash in file.hashes if with_embeddings else ():
            tensor = await _fetch(mm_hash, supply, encodings)
            scope.ticket.reserve(scope.ticket.bytes + len(tensor.data))
            encoded.embeddings.append(tensor)
    response.usage.CopyFrom(usage)
    return response


async def _fetch(mm_hash: bytes, supply: Supply, encodings: Encodings) -> api.Tensor:
    """From the store, or else straight from an encoder."""
    for again in (False, True):
        entries = [b"" if again else await encodings.ec.pull(mm_hash) or b""]
        if again:
            await supply.ensure([mm_hash], True, lambda _, entry: entries.append(entry))  # noqa: B023
        try:
            array = await asyncio.to_thread(codec.decode_array, mm_hash, entries[-1], "embedding")
        except codec.BadEntryError:
            continue
        return api.Tensor(shape=array.shape, data=array.tobytes())
    raise internal("an embedding never arrived whole")
