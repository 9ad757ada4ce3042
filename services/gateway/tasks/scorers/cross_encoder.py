"""Scores with a cross-encoder: joins each query and document into one text for the encoders.

A document that does not fit the context beside the query is read in overlapping windows, each a
pair of its own, and gets the score of its best window.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triptych.runners.models.bert.family import CrossEncoder
from triptych.runners.models.pooling.units import TOKEN, Text, make_text
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.texts import encode_texts
from triptych.services.gateway.prompt.framing import TextTokenizer, longest_first
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.gateway.tasks.handler import TaskHandler
from triptych.services.gateway.tasks.scorers.interface import (
    MAX_PAIRS,
    Pair,
    ScoringRequest,
    refuse_instruction,
)

# Windows overlap by this share of their length, so a passage that is no longer lies whole in one.
OVERLAP_SHARE = 0.25
# A query must leave this share of a pair to each window. Narrower windows would say too little.
MIN_WINDOW_SHARE = 0.25
# A document is tokenised in pieces of this many characters for each token of the context, which
# is few enough that `TextTokenizer.encode` reads all of a piece.
PIECE_CHARACTERS_PER_TOKEN = 32


class Window(NamedTuple):
    """One text for the model: the query's first tokens, and a window of a document."""

    pair: int
    query: Sequence[int]
    query_length: int
    document: Sequence[int]


class CrossEncoderScorer(TaskHandler[CrossEncoder]):
    """A pair's score is that of sentence-transformers' CrossEncoder."""

    def open(self) -> None:
        self.applies_sigmoid = self.family.applies_sigmoid
        self._tokenizer = TextTokenizer(self.family)
        # A piece ends before a space if it can, since no token spans that place.
        size = self.family.texts.max_length * PIECE_CHARACTERS_PER_TOKEN
        self._piece = re.compile(rf".{{1,{size}}}(?= |\Z)|.{{{size}}}", re.DOTALL)

    async def score(
        self,
        inputs: Sequence[EmbedInput],
        pairs: Sequence[Pair],
        request: ScoringRequest,
        ctx: RequestContext,
    ) -> NDArray[np.float32]:
        refuse_instruction(request)
        room = self._pair_room(request)
        windows = await self.pipeline.threads.collect(
            self._make_windows(inputs, pairs, request, room), ctx
        )
        # Every window repeats the query, so a small request can grow large.
        repeated = sum(window.query_length for window in windows)
        ctx.ticket.reserve(ctx.ticket.bytes + repeated * TOKEN.itemsize)
        rows = await encode_texts(map(self._join, windows), self.pipeline, ctx)
        logits = np.full(len(pairs), -np.inf, np.float32)
        np.maximum.at(logits, [window.pair for window in windows], rows[:, 0])
        return logits

    def _pair_room(self, request: ScoringRequest) -> int:
        """Returns the tokens that a query and a window may have together."""
        limit = self.family.texts.max_length
        frame = self._tokenizer.pair.length
        room = min(limit, request.truncate_tokens or limit) - frame
        if room < 2:
            cause = f"a pair needs at least {frame + 2} tokens"
            raise invalid("truncate_tokens", f"{cause}, not {request.truncate_tokens}")
        return room

    def _read_query(self, given: EmbedInput, request: ScoringRequest) -> Sequence[int]:
        texts = self.family.texts
        query, whole = self._tokenizer.encode(given.text, texts.default_prompt)
        if not whole and not request.truncate_tokens:
            raise too_long(f"{len(given.text)} characters", texts.max_length, given.field)
        return array("i", query)

    def _make_windows(
        self,
        inputs: Sequence[EmbedInput],
        pairs: Sequence[Pair],
        request: ScoringRequest,
        room: int,
    ) -> Iterator[Window]:
        """Yields at least one window for each pair."""
        limit = self.family.texts.max_length
        queries: dict[int, Sequence[int]] = {}
        count = 0
        for index, (place, document) in enumerate(pairs):
            if place not in queries:
                queries[place] = self._read_query(inputs[place], request)
            query = queries[place]
            # Tokens beyond these would be cut, or else are too many for the windows that remain.
            most = limit if request.truncate_tokens else (MAX_PAIRS - count) * room + 1
            most = min(most, request.max_tokens_per_doc or most)
            tokens = self._tokenize(inputs[document].text, most)
            if request.truncate_tokens:
                of_query, of_document = longest_first(len(query), len(tokens), room)
                windows = [Window(index, query, of_query, tokens[:of_document])]
            else:
                pieces = self._windows(tokens, len(query), room, inputs[place].field)
                windows = [Window(index, query, len(query), piece) for piece in pieces]
            count += len(windows)
            if count > MAX_PAIRS:
                cause = f"need over {MAX_PAIRS} windows of {limit} tokens"
                raise invalid("documents", f"{cause}; send fewer, or set max_tokens_per_doc")
            yield from windows

    def _tokenize(self, document: str, most: int) -> Sequence[int]:
        """Returns up to `most` of a document's first tokens, and reads little beyond them."""
        tokens = array("i")  # A list is 9 times larger.
        for piece in self._piece.finditer(document):
            tokens.extend(self._tokenizer.encode(piece[0])[0])
            if len(tokens) >= most:
                break
        return tokens[:most]

    def _windows(
        self, tokens: Sequence[int], query_length: int, room: int, query_field: str
    ) -> list[Sequence[int]]:
        """Covers a document with equal windows that each fit in `room` beside the whole query."""
        width = room - query_length
        if len(tokens) <= width:
            return [tokens]
        if width < room * MIN_WINDOW_SHARE:
            what = f"{query_length} tokens, with a document or a useful window of it,"
            raise too_long(what, self.family.texts.max_length, query_field)
        last = len(tokens) - width
        starts = [*range(0, last, width - int(width * OVERLAP_SHARE)), last]
        return [tokens[start : start + width] for start in starts]

    def _join(self, window: Window) -> Text:
        query = window.query[: window.query_length]
        ids, types = self._tokenizer.pair.around(query, window.document)
        return make_text(ids, types if self.family.reads_token_types else 0)
