"""Embeds texts: tokenises them, groups them into units, and has the encoders return vectors."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.models.pooling.family import Embedder
from triptych.runners.models.pooling.units import Text, make_text
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.texts import encode_texts
from triptych.services.gateway.prompt.framing import TextTokenizer
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.sampling import check_token_ids
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.gateway.tasks.embedders.interface import InputEmbedder, choose_prompt


class TextEmbedder(InputEmbedder[Embedder]):
    def open(self) -> None:
        self._tokenizer = TextTokenizer(self.family)
        self.normalizes = self.family.pooling.normalizes
        self.info.dimensions = self.family.dimensions
        self.info.prompt_names.extend(self.family.texts.prompts)

    async def embed(
        self, inputs: Sequence[EmbedInput], request: api.EmbedRequest, ctx: RequestContext
    ) -> Iterable[NDArray[np.float32]]:
        if request.HasField("add_special_tokens") and not request.add_special_tokens:
            raise invalid("add_special_tokens", "must be true, as this model was trained")
        return await encode_texts(self._read_texts(inputs, request), self.pipeline, ctx)

    def _read_texts(
        self, inputs: Sequence[EmbedInput], request: api.EmbedRequest
    ) -> Iterator[Text]:
        prompt = choose_prompt(request, self.family.texts.prompts, self.family.texts.default_prompt)
        pools_prompt = self.family.pooling.includes_prompt
        unpooled = 0 if pools_prompt else self._tokenizer.prompt_length(prompt)
        for given in inputs:
            field = given.field
            if not given.token_ids:
                tokens, whole = self._tokenizer.encode(given.text, prompt)
                tokens, _ = self._tokenizer.single.around(tokens)
                yield make_text(self._fit(field, tokens, whole, request), unpooled=unpooled)
            elif request.prompt_name:
                raise invalid("prompt_name", f"is for text, and {field} is token ids")
            else:
                tokens = list(given.token_ids)
                self._check_ids(field, tokens)
                yield make_text(self._fit(field, tokens, True, request), unpooled=0)

    def _check_ids(self, field: str, tokens: list[int]) -> None:
        start = self._tokenizer.single.start
        end = self._tokenizer.single.end
        if tokens[: len(start)] != start or tokens[len(tokens) - len(end) :] != end:
            sides = {"start": start, "end": end}
            needs = [f"{side} with {' '.join(map(str, ids))}" for side, ids in sides.items() if ids]
            cause = (
                f"token ids must {' and '.join(needs)}, so these are another tokenizer's. "
                "Send text; in LangChain, set check_embedding_ctx_length=False"
            )
            raise invalid(field, cause)
        check_token_ids(field, tokens, self.info)

    def _fit(
        self, field: str, tokens: list[int], whole: bool, request: api.EmbedRequest
    ) -> list[int]:
        """Cuts a text if the request allows, and pads it. `whole` is false if it is cut already."""
        if not tokens:
            raise invalid(field, "has no tokens")
        limit = self.family.texts.max_length
        end = self._tokenizer.single.end
        if (len(tokens) > limit or not whole) and not (request.truncate or request.truncate_tokens):
            why = ", more than the model's sliding window," if limit == self.family.window else ""
            raise too_long(f"{len(tokens)} tokens or more{why}", limit, field)
        kept = min(limit, request.truncate_tokens or limit)
        if len(tokens) > kept:
            tokens = tokens[: max(0, kept - len(end))] + end
        return self._tokenizer.pad(tokens)
