"""Embeds with language models: writes each input as a prompt, which an LM replica computes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.models.lm_pooling.embedders import ColQwen2, Qwen3VlEmbedder
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.prompt.builder import Prompt, PromptBuilder
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.validation import ChatMessage
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.gateway.tasks.embedders.interface import (
    VALUE_BYTES,
    InputEmbedder,
    choose_prompt,
    refuse_mixed_input,
    unit_length,
)
from triptych.services.gateway.tasks.embedders.pooler import LmPooler, PromptWriter, pages_of
from triptych.services.tokenizer.tokenizer import Tokenizer

QUERY_PADDING = 10  # ColQwen2 is trained with so many padding tokens after a query.

Family = TypeVar("Family", Qwen3VlEmbedder, ColQwen2)


class LmEmbedder(InputEmbedder[Family]):
    def open(self) -> None:
        self._tokenizer = Tokenizer(self.family.checkpoint)
        self._builder = PromptBuilder(self.family, self._tokenizer, self.settings.chat_template)
        self._pooler = LmPooler(self._tokenizer, self.pipeline)
        self.info.dimensions = self.family.dimensions

    def check(self, given: EmbedInput) -> None:
        if given.token_ids:
            advice = "Send text; in LangChain, set check_embedding_ctx_length=False"
            raise invalid(given.field, f"this model takes no token ids. {advice}")

    async def _pool(
        self,
        inputs: Sequence[EmbedInput],
        write: PromptWriter,
        pooling: Literal["last", "all"],
        request: api.EmbedRequest,
        ctx: RequestContext,
    ) -> list[NDArray[np.float32]]:
        limit = await self._pooler.longest_prompt(ctx)
        return await self._pooler.pool(
            inputs=inputs,
            groups=[[index] for index in range(len(inputs))],
            write=write,
            params=SamplingParams(pooling=pooling),
            truncate_tokens=request.truncate_tokens or (limit if request.truncate else 0),
            ctx=ctx,
            bytes_a_token=self.info.dimensions * VALUE_BYTES if pooling == "all" else 0,
        )


class ChatEmbedder(LmEmbedder[Qwen3VlEmbedder]):
    """An input is a user's message, after a system message with the checkpoint's prompt."""

    def open(self) -> None:
        super().open()
        self.normalizes = self.family.pooling.normalizes
        self.info.prompt_names.extend(self.family.prompts)

    async def embed(
        self, inputs: Sequence[EmbedInput], request: api.EmbedRequest, ctx: RequestContext
    ) -> Iterable[NDArray[np.float32]]:
        instruction = choose_prompt(request, self.family.prompts, self.family.default_prompt)
        if request.continue_final_message and request.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be used with add_generation_prompt")
        write = partial(self._write, instruction, request)
        states = np.stack(await self._pool(inputs, write, "last", request, ctx))
        return unit_length(states) if self.normalizes else states

    def _write(self, instruction: str, request: api.EmbedRequest, given: EmbedInput) -> Prompt:
        messages = list(given.conversation.messages)
        if given.is_chat and request.prompt_name:
            raise invalid("prompt_name", "is not for messages; put the prompt in a system message")
        if instruction and not given.is_chat:
            messages.insert(0, ChatMessage("system", (instruction,)))
        continues = request.continue_final_message
        if continues and not isinstance(messages[-1].parts[-1], str):
            raise invalid("continue_final_message", "needs a last message that ends in text")
        opens_turn = self.family.adds_generation_prompt and not continues
        if request.HasField("add_generation_prompt"):
            opens_turn = request.add_generation_prompt
        chat = replace(
            given.conversation,
            messages=messages,
            add_generation_prompt=opens_turn,
            continue_final_message=continues,
        )
        # The tokenizer appends the token that is pooled.
        adds_tokens = request.add_special_tokens or not request.HasField("add_special_tokens")
        return self._builder.write(chat, pages_of(given), adds_tokens)


class TokenEmbedder(LmEmbedder[ColQwen2]):
    """An input is a page or a query, each in the frame that the model was trained with."""

    normalizes = True

    def open(self) -> None:
        super().open()
        padding = self._tokenizer.named_tokens.get("pad_token")
        if not padding:
            raise SetupError("this model pads its queries, and its tokenizer has no pad_token")
        self._query_suffix = padding * QUERY_PADDING

    def check(self, given: EmbedInput) -> None:
        super().check(given)
        refuse_mixed_input(given, self.info.name)

    async def embed(
        self, inputs: Sequence[EmbedInput], request: api.EmbedRequest, ctx: RequestContext
    ) -> Iterable[NDArray[np.float32]]:
        choose_prompt(request, prompts={}, default="")  # It refuses any name.
        outputs = await self._pool(inputs, self._write, "all", request, ctx)
        vectors = (unit_length(own.reshape(-1, self.info.dimensions)) for own in outputs)
        return await self.pipeline.threads.collect(vectors, ctx)

    def _write(self, given: EmbedInput) -> Prompt:
        if not given.pages:
            text = (
                self.family.query_prefix + self._tokenizer.escape(given.text) + self._query_suffix
            )
            return self._builder.write_raw(text, add_special_tokens=True, parse_special=True)
        return self._builder.write_raw(
            self.family.page_prompt,
            add_special_tokens=True,
            parse_special=True,
            files=[pages_of(given)],
        )
