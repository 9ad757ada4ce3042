"""Turns a request's messages and files into prompts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily
from triptych.services.gateway.media.options import read_options, read_page_options
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.media_loader import LoadedMedia, MediaLoader
from triptych.services.gateway.prompt.builder import Page, Prompt, PromptBuilder
from triptych.services.gateway.request import validation
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.sampling import check_token_ids
from triptych.services.gateway.request.validation import (
    QUICKLY_VALIDATED_BYTES,
    ChatRequest,
    MediaPart,
)
from triptych.services.gateway.tasks.encode import encode_media
from triptych.services.gateway.tasks.handler import TaskHandler
from triptych.services.tokenizer.tokenizer import Tokenizer

# A prompt this small is built on the event loop, in less time than a thread would take to start it.
SMALL_REQUEST_BYTES = 2048

Files = list[list[LoadedMedia]]  # Each file's pages. Most files have one.


@dataclass(frozen=True)
class PreparedRequest:
    request: ChatRequest
    prompts: list[Prompt]
    files: Files
    context_length: int


class PromptTask(TaskHandler[DecoderFamily]):
    """Answers the requests that end before generation begins: Tokenize and Encode."""

    def open(self) -> None:
        self.tokenizer = Tokenizer(self.family.checkpoint)
        self._builder = PromptBuilder(self.family, self.tokenizer, self.settings.chat_template)
        processor = self.family.processor
        self._media = MediaLoader(processor, self.settings, self.pipeline) if processor else None
        # This is the config as transformers would save it now.
        self.tokenizer_config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.family.checkpoint.read_json("tokenizer_config.json"),
            **self.tokenizer.named_tokens,
            "chat_template": self._builder.chat_format.source or None,
        }

    async def tokenize(
        self, message: api.GenerateRequest, ctx: RequestContext
    ) -> api.TokenizeResponse:
        if message.prompts:
            raise invalid("prompts", "only one prompt can be tokenized at a time")
        if message.HasField("prompt") and not message.prompt.ByteSize():  # No model could take it.
            adds = message.add_special_tokens or not message.HasField("add_special_tokens")
            return api.TokenizeResponse(token_ids=self.tokenizer.encode("", adds))
        prepared = await self._prepare(message, ctx, must_fit=False)
        return api.TokenizeResponse(token_ids=prepared.prompts[0].tokens)

    async def detokenize(self, message: api.GenerateRequest, ctx: RequestContext) -> str:
        """Returns the text of the prompt's token ids."""
        check_token_ids("tokens", message.prompt.token_ids, self.info)
        decode = partial(self.tokenizer.decode, message.prompt.token_ids)
        return await self.pipeline.threads.run(decode, ctx)

    async def encode(self, message: api.EncodeRequest, ctx: RequestContext) -> api.EncodeResponse:
        if not message.content or any(part.HasField("text") for part in message.content):
            raise invalid("content", "must be one or more files, and no text")
        parts = validation.media_parts("content", message.content, self.info)
        files = await self._load_files(parts, message.media_options, math.inf, ctx)
        for part, file in zip(parts, files, strict=True):
            if len(file) > 1:
                cause = f"a handle stands for one page, not {len(file)}; choose one with `pages`"
                raise invalid(part.field, cause)
        media = [page for [page] in files]
        return await encode_media(media, message.return_embeddings, self.pipeline, ctx)

    async def close(self) -> None:
        if self._media:
            await self._media.close()

    async def _prepare(
        self, message: api.GenerateRequest, ctx: RequestContext, must_fit: bool
    ) -> PreparedRequest:
        """Validates a request, loads its files, and writes its prompts.

        With `must_fit`, the first prompt that exceeds the context ends the work.
        """
        threads = self.pipeline.threads
        if ctx.ticket.bytes < QUICKLY_VALIDATED_BYTES:
            request = self._validate(message)
        else:
            validate = partial(self._validate, message)
            request = await threads.run(validate, ctx, QUICKLY_VALIDATED_BYTES)
        ctx.timeline.request_id = message.request_id or ctx.timeline.request_id
        with ctx.timeline.waiting("replica"):
            limit = await self.pipeline.peers.wait_for_context_length()
        files = await self._load_files(
            request.conversation.files, message.media_options, limit, ctx
        )
        written = self._write_prompts(request, files, limit)
        checked = (_checked(prompt, request, limit, must_fit) for prompt in written)
        if not files and ctx.ticket.bytes < SMALL_REQUEST_BYTES:
            prompts = list(checked)
        else:
            text_size = max(SMALL_REQUEST_BYTES, request.characters) if files else 0
            prompts = await threads.collect(checked, ctx, text_size)
        return PreparedRequest(request, prompts, files, limit)

    def _validate(self, message: api.GenerateRequest) -> ChatRequest:
        request = validation.validate(message, self.info, self.settings)
        if message.prompt_files and not (
            request.parse_special_tokens and self._builder.is_templated(message.prompt.text)
        ):
            return replace(request, raw_prompts=())
        return request

    async def _load_files(
        self, parts: Sequence[MediaPart], given: api.MediaOptions, limit: float, ctx: RequestContext
    ) -> Files:
        """Loads a request's files, which together may take up to `limit` tokens."""
        if not parts and not given.ByteSize():
            return []
        options = read_options(given, self.info.media_options, self.settings)
        if not self._media:
            raise invalid("media_options", f"{self.info.name} takes only text")
        return await self._media.load(parts, options, read_page_options(given), limit, ctx)

    def _write_prompts(self, request: ChatRequest, files: Files, limit: int) -> Iterator[Prompt]:
        """Text that is sure to exceed `limit` tokens is refused without being tokenized."""
        paged = [[(page.plan, page.hashes) for page in file] for file in files]
        if request.raw_prompts:
            for raw in request.raw_prompts:
                yield self._write_raw(raw, request, paged, limit)
            return
        if request.characters > limit * self.tokenizer.longest_token:
            raise too_long(f"{request.characters} characters", limit)
        chat = request.conversation
        if files:
            chat = chat.with_pages([len(file) for file in files])
        pages = [page for file in paged for page in file]
        yield self._builder.write(chat, pages, request.add_special_tokens)

    def _write_raw(
        self,
        raw: str | list[int],
        request: ChatRequest,
        files: Sequence[Sequence[Page]],
        limit: int,
    ) -> Prompt:
        if isinstance(raw, list):
            return Prompt(raw)
        most = limit * self.tokenizer.longest_token
        if len(raw) > most and not request.truncate_prompt_tokens:
            raise too_long(f"{len(raw)} characters", limit)
        prompt = self._builder.write_raw(
            raw[-most:], request.add_special_tokens, request.parse_special_tokens, files
        )
        # A tokenizer may have special tokens that the model lacks, or has only for files.
        placeholders = self._builder.placeholder_ids if prompt.items else ()
        for token in set(prompt.tokens):
            if token >= self.info.vocabulary_size and token not in placeholders:
                name = self.tokenizer.decode([token])
                raise invalid("prompt", f"spells the token {name}, which the model lacks")
        return prompt


def _checked(prompt: Prompt, request: ChatRequest, limit: int, must_fit: bool) -> Prompt:
    """Truncates a prompt if the request asks for that. Raises RequestError."""
    if not prompt.tokens:
        raise invalid("messages", "the prompt is empty")
    asked = request.truncate_prompt_tokens
    if asked:
        prompt = _truncated(prompt, max(1, limit - request.least_answer) if asked < 0 else asked)
    length = len(prompt.tokens)
    if must_fit and length + request.least_answer > limit:
        what = f"a prompt of {length} tokens and an answer of {request.least_answer}"
        raise too_long(what, limit, prompt_tokens=length)
    return prompt


def _truncated(prompt: Prompt, tokens: int) -> Prompt:
    if prompt.items and len(prompt.tokens) > tokens:
        raise invalid("truncate_prompt_tokens", "cannot cut a prompt that has files")
    return replace(prompt, tokens=prompt.tokens[-tokens:])
