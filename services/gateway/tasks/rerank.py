"""Answers Rerank and Score: pairs queries with documents, and has the model's own scorer run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.models.bert.family import CrossEncoder
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.texts import check_count
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.embed import EmbedTask
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput, InputReader
from triptych.services.gateway.tasks.handler import TaskHandler
from triptych.services.gateway.tasks.scorers.cross_encoder import CrossEncoderScorer
from triptych.services.gateway.tasks.scorers.interface import (
    MAX_PAIRS,
    Pair,
    Scorer,
    ScoringRequest,
)
from triptych.services.gateway.tasks.scorers.language_model import LmScorer
from triptych.services.gateway.tasks.scorers.similarity import SimilarityScorer


class RerankTask(TaskHandler[ModelFamily]):
    """Holds a reranker's scorer. An embedder scores through its EmbedTask instead."""

    def open(self) -> None:
        family = self.family
        self.scorer: CrossEncoderScorer | LmScorer
        if isinstance(family, DecoderFamily):
            self.scorer = LmScorer(family, self.settings, self.info, self.pipeline)
        else:
            assert isinstance(family, CrossEncoder)
            self.scorer = CrossEncoderScorer(family, self.settings, self.info, self.pipeline)
        self.scorer.open()
        self.reader = InputReader(family, self.settings, self.info, self.pipeline)
        self.reader.open()

    async def close(self) -> None:
        await self.reader.close()


async def rerank(
    task: RerankTask | EmbedTask, request: api.RerankRequest, ctx: RequestContext
) -> api.RerankResponse:
    if request.query and request.HasField("query_input"):
        raise invalid("query_input", "cannot be used with query")
    if request.documents and request.document_inputs:
        raise invalid("document_inputs", "cannot be used with documents")
    check_count("documents", len(request.documents) + len(request.document_inputs))
    query = api.Prompt(text=request.query) if request.query else request.query_input
    documents = request.document_inputs or [api.Prompt(text=text) for text in request.documents]
    values = await _score_documents(task, {"query": query}, documents, request, ctx)
    scores = _activate(values, task, request)
    response = api.RerankResponse(request_id=ctx.timeline.request_id, usage=ctx.result.usage)
    # Logits tell apart documents whose sigmoids are equal.
    for index in np.argsort(-values, kind="stable")[: request.top_n or None].tolist():
        response.results.add(index=index, relevance_score=float(scores[index]))
    return response


async def score(
    task: RerankTask | EmbedTask, request: api.ScoreRequest, ctx: RequestContext
) -> api.ScoreResponse:
    count = len(request.documents)
    check_count("documents", count)
    if len(request.queries) not in (1, count):
        cause = f"must be one, or one for each of the {count} documents"
        raise invalid("queries", f"{cause}, not {len(request.queries)}")
    queries = {f"queries[{index}]": query for index, query in enumerate(request.queries)}
    values = await _score_documents(task, queries, request.documents, request, ctx)
    return api.ScoreResponse(
        request_id=ctx.timeline.request_id,
        scores=_activate(values, task, request).tolist(),
        usage=ctx.result.usage,
    )


def _scorer(task: RerankTask | EmbedTask) -> Scorer:
    return task.scorer if isinstance(task, RerankTask) else SimilarityScorer(task.embedder)


async def _score_documents(
    task: RerankTask | EmbedTask,
    queries: Mapping[str, api.Prompt],
    documents: Sequence[api.Prompt],
    request: ScoringRequest,
    ctx: RequestContext,
) -> NDArray[np.float64]:
    """Returns each document's best value over its pages. `queries` are keyed by their fields."""
    for field, query in queries.items():
        if not query.ListFields():
            raise invalid(field, "must not be empty")
    prompts = {**queries, **{f"documents[{index}]": own for index, own in enumerate(documents)}}
    check = partial(_check_input, task)
    options = request.media_options
    inputs = await task.reader.read_fields(prompts, options, ctx, check, allows_empty=True)
    pairs = _make_pairs(inputs, len(queries))
    values = await _scorer(task).score(inputs, pairs, request, ctx)
    best = np.full(len(documents), -np.inf)
    np.maximum.at(best, [inputs[place].index - len(queries) for _, place in pairs], values)
    return best


def _check_input(task: RerankTask | EmbedTask, given: EmbedInput) -> None:
    if given.token_ids or given.is_chat:
        raise invalid(given.field, "must be text or content")
    if isinstance(task, EmbedTask):
        task.embedder.check(given)


def _make_pairs(inputs: Sequence[EmbedInput], queries: int) -> list[Pair]:
    """Pairs each page of a document with each page of its query. The queries come first."""
    places_by_query = defaultdict[int, list[int]](list)
    pairs: list[Pair] = []
    for place, given in enumerate(inputs):
        if given.index < queries:
            places_by_query[given.index].append(place)
            continue
        query = given.index - queries if queries > 1 else 0
        pairs += [(own, place) for own in places_by_query[query]]
        if len(pairs) > MAX_PAIRS:
            raise invalid("documents", f"make over {MAX_PAIRS} pairs with the query's pages")
    return pairs


def _activate(
    values: NDArray[np.float64], task: RerankTask | EmbedTask, request: ScoringRequest
) -> NDArray[np.float64]:
    is_wanted = request.use_activation or not request.HasField("use_activation")
    if is_wanted and _scorer(task).applies_sigmoid:
        return np.exp(-np.logaddexp(0, -values))
    return values
