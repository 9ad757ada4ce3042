"""Embeds texts: tokenises them, groups them into units, and has the encoders return vectors."""

import asyncio
from collections.abc import Iterator

from triptych.connectors import codec
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import UnitData
from triptych.runners.models.bert.family import Bert
from triptych.services.gateway.pipeline import embeddings
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import EncodeCoordinator
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.validation import check_token_ids
from triptych.services.tokenizer.tokenizer import Tokenizer

MAX_INPUTS = 2048
# A unit of this many tokens fills an encoder's threads, and is small enough to spread the work.
GROUP_TOKENS = 512


class EmbedTask:
    """Answers embedding requests. The vectors come straight from the encoders, unstored."""

    def __init__(self, family: Bert, info: api.ModelInfo, coordinator: EncodeCoordinator) -> None:
        self._texts, self._info, self._coordinator = family.texts, info, coordinator
        self._tokenizer, config = Tokenizer(family.checkpoint), family.config
        info.context_length, info.vocabulary_size = family.texts.max_length, config["vocab_size"]
        info.dimensions = config["hidden_size"]
        self._framing = self._tokenizer.encode("", add_special_tokens=True)  # Such as [CLS] [SEP].

    async def embed(self, request: api.EmbedRequest, ctx: RequestContext) -> api.EmbedResponse:
        if not 0 < len(request.inputs) <= MAX_INPUTS:
            raise invalid("input", f"must be 1 to {MAX_INPUTS} texts, not {len(request.inputs)}")
        if request.dimensions not in (0, self._info.dimensions):
            raise invalid("dimensions", f"this model gives only {self._info.dimensions}")
        units = await asyncio.to_thread(lambda: list(self._group_into_units(request)))
        hashes, makers = embeddings.hash_units(units, ctx.mm_hasher)
        provider = embeddings.EmbeddingProvider(self._coordinator, [(hashes, makers)], ctx)
        entries = await provider.encode_directly(hashes)
        usage = ctx.result.usage
        usage.prompt_tokens = sum(unit.shape[0] for unit in units)
        response = api.EmbedResponse(usage=usage)
        for mm_hash in hashes:
            for row in codec.decode_array(mm_hash, entries[mm_hash], "embedding"):
                response.embeddings.add(values=row.tolist())
        return response

    def _group_into_units(self, request: api.EmbedRequest) -> Iterator[UnitData]:
        group: list[list[int]] = []
        for index, given in enumerate(request.inputs):
            group.append(self._tokenize(f"input[{index}]", given, request))
            if sum(map(len, group)) >= GROUP_TOKENS or index + 1 == len(request.inputs):
                yield self._texts.unit(group)
                group = []

    def _tokenize(self, field: str, given: api.Prompt, request: api.EmbedRequest) -> list[int]:
        limit, tokenizer, tokens = self._texts.max_length, self._tokenizer, list(given.token_ids)
        if bool(given.text) == bool(tokens):
            raise invalid(field, "must be text or token ids, and not empty")
        if tokens and len(self._framing) == 2 and [tokens[0], tokens[-1]] != self._framing:
            start, end = self._framing
            cause = f"token ids must start with {start} and end with {end}, so these are another "
            cause += "tokenizer's. Send text; in LangChain, set check_embedding_ctx_length=False"
            raise invalid(field, cause)
        check_token_ids(field, tokens, self._info)
        text, most = tokenizer.squeeze(given.text), limit * tokenizer.longest_token
        tokens = tokens or tokenizer.encode(tokenizer.escape(text[:most]), True)
        if not (request.truncate or request.truncate_tokens) and (
            len(tokens) > limit or text[most:]
        ):
            raise too_long(f"{len(tokens)} tokens or more", limit, field)
        kept = min(limit, request.truncate_tokens or limit)
        return tokens if len(tokens) <= kept else [*tokens[: kept - 1], tokens[-1]]
