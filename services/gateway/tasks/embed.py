"""Answers Embed: reads the inputs, has the model's own embedder run, and writes the response."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import ModelFamily
from triptych.runners.models.dual_encoder.family import DualEncoder
from triptych.runners.models.lm_pooling.embedders import ColQwen2, Qwen3VlEmbedder
from triptych.runners.models.pooling.family import Embedder
from triptych.services.gateway.pipeline.answer_memory import reserve_answer
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.texts import check_count
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.embedders.dual import DualEmbedder
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput, InputReader
from triptych.services.gateway.tasks.embedders.interface import (
    VALUE_BYTES,
    InputEmbedder,
    unit_length,
)
from triptych.services.gateway.tasks.embedders.language_models import ChatEmbedder, TokenEmbedder
from triptych.services.gateway.tasks.embedders.texts import TextEmbedder
from triptych.services.gateway.tasks.handler import TaskHandler

SMALL_ANSWER_VALUES = 1 << 15  # So many are copied in less time than a thread takes to start.
# A family gets the embedder of the first class here that it is an instance of.
EMBEDDERS: dict[type[ModelFamily], type[InputEmbedder[Any]]] = {
    DualEncoder: DualEmbedder,
    Embedder: TextEmbedder,
    Qwen3VlEmbedder: ChatEmbedder,
    ColQwen2: TokenEmbedder,
}


class EmbedTask(TaskHandler[ModelFamily]):
    def open(self) -> None:
        kind = next(own for family, own in EMBEDDERS.items() if isinstance(self.family, family))
        self.embedder = kind(self.family, self.settings, self.info, self.pipeline)
        self.embedder.open()
        self.reader = InputReader(self.family, self.settings, self.info, self.pipeline)
        self.reader.open()

    async def close(self) -> None:
        await self.reader.close()
        await self.embedder.close()

    async def embed(self, request: api.EmbedRequest, ctx: RequestContext) -> api.EmbedResponse:
        check_count("input", len(request.inputs))
        if request.dimensions > self.info.dimensions:
            cause = f"must be at most this model's {self.info.dimensions}, not {request.dimensions}"
            raise invalid("dimensions", cause)
        inputs = await self.reader.read(
            "input", request.inputs, request.media_options, ctx, self.embedder.check
        )
        size = len(inputs) * self.info.dimensions * VALUE_BYTES
        reserve_answer(ctx.ticket, size, advice="send fewer texts")
        vectors = list(await self.embedder.embed(inputs, request, ctx))
        respond = partial(self._respond, inputs, vectors, request.dimensions, ctx.result.usage)
        if sum(own.size for own in vectors) <= SMALL_ANSWER_VALUES:
            return respond()
        return await self.pipeline.threads.run(respond, ctx)

    def _respond(
        self,
        inputs: Sequence[EmbedInput],
        vectors: Iterable[NDArray[np.float32]],
        dimensions: int,
        usage: api.Usage,
    ) -> api.EmbedResponse:
        response = api.EmbedResponse(usage=usage)
        for given, own in zip(inputs, vectors, strict=True):
            response.embeddings.add(
                values=self._shorten(own, dimensions or self.info.dimensions).ravel().tolist(),
                index=given.index,
                page=given.page,
                vectors=len(own) if own.ndim > 1 else 0,
            )
        return response

    def _shorten(self, vectors: NDArray[np.float32], dimensions: int) -> NDArray[np.float32]:
        """Keeps each vector's first values. One that had unit length gets it again."""
        kept = vectors[..., :dimensions]
        if dimensions < vectors.shape[-1] and self.embedder.normalizes:
            return unit_length(kept)
        return kept
