"""Ranks documents: pairs each with the query, and has the encoders score the pairs.

A document that does not fit the context beside the query is read in overlapping windows, each a
pair of its own, and gets the score of its best window.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.models.bert.family import CrossEncoder
from triptych.runners.models.pooling.units import TOKEN, Text, make_text
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.texts import check_count, encode_texts
from triptych.services.gateway.prompt.framing import TextTokenizer, longest_first
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.tasks.handler import TaskHandler

# This bounds a request's work at about five times that of the most documents that it may have.
MAX_PAIRS = 10_000
# Windows overlap by this share of their length, so a passage that is no longer lies whole in one.
OVERLAP_SHARE = 0.25
# A query must leave this share of a pair to each window. Narrower windows would say too little.
MIN_WINDOW_SHARE = 0.25
# A document is tokenised in pieces of this many characters for each token of the context, which
# is few enough that `TextTokenizer.encode` reads all of a piece.
PIECE_CHARACTERS_PER_TOKEN = 32


class Pair(NamedTuple):
    """One text for the model: the query's first tokens, and a window of a document."""

    document: int
    query_length: int
    window: Sequence[int]


class RerankTask(TaskHandler[CrossEncoder]):
    """Answers reranking requests. A pair's score is that of sentence-transformers' CrossEncoder."""

    def open(self) -> None:
        self._tokenizer = TextTokenizer(self.family)
        # A piece ends before a space if it can, since no token spans that place.
        size = self.family.texts.max_length * PIECE_CHARACTERS_PER_TOKEN
        self._piece = re.compile(rf".{{1,{size}}}(?= |\Z)|.{{{size}}}", re.DOTALL)

    async def rerank(self, request: api.RerankRequest, ctx: RequestContext) -> api.RerankResponse:
        if not request.query:
            raise invalid("query", "must not be empty")
        check_count("documents", len(request.documents))
        room = self._pair_room(request)
        threads = self.pipeline.threads
        query = await threads.run(partial(self._read_query, request), ctx, len(request.query))
        pairs = await threads.collect(self._make_pairs(request, len(query), room), ctx)
        # Every pair repeats the query, so a small request can grow large.
        repeated = sum(pair.query_length for pair in pairs)
        ctx.ticket.reserve(ctx.ticket.bytes + repeated * TOKEN.itemsize)
        texts = (self._join(query[: pair.query_length], pair.window) for pair in pairs)
        rows = await encode_texts(texts, self.pipeline, ctx)
        logits = np.full(len(request.documents), -np.inf)
        np.maximum.at(logits, [pair.document for pair in pairs], rows[:, 0])
        scores = np.exp(-np.logaddexp(0, -logits)) if self.family.applies_sigmoid else logits
        response = api.RerankResponse(request_id=ctx.timeline.request_id, usage=ctx.result.usage)
        for index in np.argsort(-logits, kind="stable")[: request.top_n or None].tolist():
            response.results.add(index=index, relevance_score=float(scores[index]))
        return response

    def _pair_room(self, request: api.RerankRequest) -> int:
        """Returns the tokens that a query and a window may have together."""
        limit = self.family.texts.max_length
        frame = self._tokenizer.pair.length
        room = min(limit, request.truncate_tokens or limit) - frame
        if room < 2:
            cause = f"a pair needs at least {frame + 2} tokens"
            raise invalid("truncate_tokens", f"{cause}, not {request.truncate_tokens}")
        return room

    def _read_query(self, request: api.RerankRequest) -> list[int]:
        texts = self.family.texts
        query, whole = self._tokenizer.encode(request.query, texts.default_prompt)
        if not whole and not request.truncate_tokens:
            raise too_long(f"{len(request.query)} characters", texts.max_length, "query")
        return query

    def _make_pairs(
        self, request: api.RerankRequest, query_length: int, room: int
    ) -> Iterator[Pair]:
        """Yields at least one pair for each document."""
        limit = self.family.texts.max_length
        count = 0
        for index, document in enumerate(request.documents):
            # Tokens beyond these would be cut, or else are too many for the pairs that remain.
            most = limit if request.truncate_tokens else (MAX_PAIRS - count) * room + 1
            tokens = self._tokenize(document, min(most, request.max_tokens_per_doc or most))
            if request.truncate_tokens:
                of_query, of_document = longest_first(query_length, len(tokens), room)
                pairs = [Pair(index, of_query, tokens[:of_document])]
            else:
                windows = self._windows(tokens, query_length, room)
                pairs = [Pair(index, query_length, window) for window in windows]
            count += len(pairs)
            if count > MAX_PAIRS:
                cause = f"need over {MAX_PAIRS} windows of {limit} tokens"
                raise invalid("documents", f"{cause}; send fewer, or set max_tokens_per_doc")
            yield from pairs

    def _tokenize(self, document: str, most: int) -> Sequence[int]:
        """Returns up to `most` of a document's first tokens, and reads little beyond them."""
        tokens = array("i")  # A list is 9 times larger.
        for piece in self._piece.finditer(document):
            tokens.extend(self._tokenizer.encode(piece[0])[0])
            if len(tokens) >= most:
                break
        return tokens[:most]

    def _windows(self, tokens: Sequence[int], query_length: int, room: int) -> list[Sequence[int]]:
        """Covers a document with equal windows that each fit in `room` beside the whole query."""
        width = room - query_length
        if len(tokens) <= width:
            return [tokens]
        if width < room * MIN_WINDOW_SHARE:
            what = f"{query_length} tokens, with a document or a useful window of it,"
            raise too_long(what, self.family.texts.max_length, "query")
        last = len(tokens) - width
        starts = [*range(0, last, width - int(width * OVERLAP_SHARE)), last]
        return [tokens[start : start + width] for start in starts]

    def _join(self, query: Sequence[int], document: Sequence[int]) -> Text:
        ids, types = self._tokenizer.pair.around(query, document)
        return make_text(ids, types if self.family.reads_token_types else 0)
