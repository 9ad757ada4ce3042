"""Ranks documents: pairs each with the query, and has the encoders score the pairs."""

import asyncio
from array import array
from collections.abc import Sequence

import numpy as np

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.models.bert.family import CrossEncoder
from triptych.runners.models.pooling.units import TOKEN, Text, make_text
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import EncodeCoordinator
from triptych.services.gateway.pipeline.texts import check_count, encode_texts, group_into_units
from triptych.services.gateway.prompt.framing import TextTokenizer, longest_first
from triptych.services.gateway.request.errors import invalid

# How many of the query's tokens a document is read with, and the tokens that it keeps itself.
Pair = tuple[int, Sequence[int]]


class RerankTask:
    """Answers reranking requests, with the scores of sentence-transformers' CrossEncoder."""

    def __init__(self, family: CrossEncoder, coordinator: EncodeCoordinator) -> None:
        self._family, self._coordinator = family, coordinator
        self._tokenizer = TextTokenizer(family)

    async def rerank(self, request: api.RerankRequest, ctx: RequestContext) -> api.RerankResponse:
        if not request.query:
            raise invalid("query", "must not be empty")
        check_count("documents", len(request.documents))
        query, pairs = await asyncio.to_thread(self._tokenize, request)
        # Every pair repeats the query, so a small request can grow large.
        repeated = sum(length for length, _ in pairs)
        ctx.ticket.reserve(ctx.ticket.bytes + repeated * TOKEN.itemsize)
        texts = (self._join(query[:length], document) for length, document in pairs)
        units = await asyncio.to_thread(group_into_units, texts)
        logits = (await encode_texts(units, self._coordinator, ctx))[:, 0].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, -logits)) if self._family.applies_sigmoid else logits
        response = api.RerankResponse(request_id=ctx.timeline.request_id, usage=ctx.result.usage)
        for index in np.argsort(-logits, kind="stable")[: request.top_n or None].tolist():
            response.results.add(index=index, relevance_score=float(scores[index]))
        return response

    def _tokenize(self, request: api.RerankRequest) -> tuple[list[int], list[Pair]]:
        tokenizer, limit = self._tokenizer, self._family.texts.max_length
        room = min(limit, request.truncate_tokens or limit) - tokenizer.pair.length
        if room < 2:
            cause = f"a pair needs at least {tokenizer.pair.length + 2} tokens"
            raise invalid("truncate_tokens", f"{cause}, not {request.truncate_tokens}")
        query, _ = tokenizer.encode(request.query, self._family.texts.default_prompt)
        pairs: list[Pair] = []
        for document in request.documents:
            tokens = tokenizer.encode(document)[0][: request.max_tokens_per_doc or None]
            of_query, of_document = longest_first(len(query), len(tokens), room)
            pairs.append((of_query, array("i", tokens[:of_document])))  # A list is 9 times larger.
        return query, pairs

    def _join(self, query: Sequence[int], document: Sequence[int]) -> Text:
        ids, types = self._tokenizer.pair.around(query, document)
        return make_text(ids, types if self._family.reads_token_types else 0)
