"""Scores with an embedder: by the cosine of two vectors, or by MaxSim with a vector a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.pipeline.answer_memory import reserve_answer
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.gateway.tasks.embedders.interface import (
    VALUE_BYTES,
    InputEmbedder,
    unit_length,
)
from triptych.services.gateway.tasks.scorers.interface import (
    Pair,
    ScoringRequest,
    refuse_instruction,
)

QUERY_ROWS = 256  # So many of a query's vectors meet a document's at once, which bounds memory.


@dataclass
class SimilarityScorer:
    embedder: InputEmbedder[Any]
    applies_sigmoid: bool = False

    async def score(
        self,
        inputs: Sequence[EmbedInput],
        pairs: Sequence[Pair],
        request: ScoringRequest,
        ctx: RequestContext,
    ) -> NDArray[np.float32]:
        refuse_instruction(request)
        if request.max_tokens_per_doc:
            raise invalid("max_tokens_per_doc", "is not for an embedder; truncate every input")
        size = len(inputs) * self.embedder.info.dimensions * VALUE_BYTES
        reserve_answer(ctx.ticket, size, advice="send fewer documents")
        options = api.EmbedRequest(truncate_tokens=request.truncate_tokens)
        vectors = list(await self.embedder.embed(inputs, options, ctx))
        scores = (max_sim(vectors[query], vectors[document]) for query, document in pairs)
        return np.array(await self.embedder.pipeline.threads.collect(scores, ctx), np.float32)


def max_sim(query: NDArray[np.float32], document: NDArray[np.float32]) -> float:
    """Adds up each query vector's best cosine with any of the document's. For one vector on each
    side, that is their cosine."""
    rows = unit_length(np.atleast_2d(query))
    columns = unit_length(np.atleast_2d(document)).T
    pieces = (rows[at : at + QUERY_ROWS] for at in range(0, len(rows), QUERY_ROWS))
    return sum(float((piece @ columns).max(axis=1).sum()) for piece in pieces)
