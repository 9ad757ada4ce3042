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
from triptych.services.tokenizer.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer

MAX_INPUTS = 2048
# A unit of this many tokens fills an encoder's threads, and is small enough to spread the work.
GROUP_TOKENS = 512


class EmbedTask:
    """Answers embedding requests. The vectors come straight from the encoders, unstored."""

    def __init__(self, family: Bert, info: api.ModelInfo, coordinator: EncodeCoordinator) -> None:
        self._texts, self._info, self._coordinator = family.texts, info, coordinator
        self._tokenizer, config = Tokenizer(family.checkpoint), family.checkpoint.config
        info.context_length, info.vocabulary_size = family.texts.max_length, config["vocab_size"]
        info.dimensions = config["hidden_size"]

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
            group.append(self._tokenize(f"input[{index}]", given, request.truncate))
            if sum(map(len, group)) >= GROUP_TOKENS or index + 1 == len(request.inputs):
                yield self._texts.unit(group)
                group = []

    def _tokenize(self, field: str, given: api.Prompt, truncate: bool) -> list[int]:
        max_length, tokenizer = self._texts.max_length, self._tokenizer
        if bool(given.text) == bool(given.token_ids):
            raise invalid(field, "must be text or token ids, and not empty")
        if (largest := max(given.token_ids, default=0)) >= (size := self._info.vocabulary_size):
            raise invalid(field, f"token ids must be below {size}, not {largest}")
        text = given.text[: max_length * MAX_CHARACTERS_PER_TOKEN]
        tokens = list(given.token_ids) or tokenizer.encode(tokenizer.escape(text), True)
        if not truncate and (len(tokens) > max_length or text != given.text):
            cause = f"{len(tokens)} tokens or more exceed the context length of {max_length}"
            raise too_long(cause, field)
        return tokens if len(tokens) <= max_length else [*tokens[: max_length - 1], tokens[-1]]
