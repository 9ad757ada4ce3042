"""What reranking and scoring ask of each kind of model."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput

# This bounds a request's work at about five times that of the most documents that it may have.
MAX_PAIRS = 10_000

ScoringRequest: TypeAlias = api.RerankRequest | api.ScoreRequest
Pair: TypeAlias = tuple[int, int]  # The places of a query and of a document among the inputs.


class Scorer(Protocol):
    applies_sigmoid: bool  # Whether clients get the sigmoid of what `score` returns.

    async def score(
        self,
        inputs: Sequence[EmbedInput],
        pairs: Sequence[Pair],
        request: ScoringRequest,
        ctx: RequestContext,
    ) -> NDArray[np.float32]:
        """Returns a value for each pair, and fills in the usage. It reads only the options of
        `request`. Raises RequestError."""


def refuse_instruction(request: ScoringRequest) -> None:
    if request.instruction:
        raise invalid("instruction", "is not supported; this model's prompt has no place for one")
