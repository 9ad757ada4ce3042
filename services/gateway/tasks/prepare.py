"""Turns a validated request into prompts: loads its files, renders it, and tokenizes it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.config.settings import Settings
from triptych.services.gateway.media.options import read_options, read_page_options
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.media_loader import LoadedMedia, MediaLoader
from triptych.services.gateway.prompt.builder import Page, Prompt, PromptBuilder
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.validation import ChatRequest, MediaPart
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


@dataclass(frozen=True)
class Preparer:
    """Prepares the requests of one version of a model."""

    settings: Settings
    info: api.ModelInfo
    tokenizer: Tokenizer
    builder: PromptBuilder
    media: MediaLoader | None  # None if the model takes only text.

    async def prepare(
        self, message: api.GenerateRequest, request: ChatRequest, limit: int, ctx: RequestContext
    ) -> PreparedRequest:
        """`request` is the validated `message`, and `limit` the context length to fit."""
        if message.prompt_files and not (
            request.parse_special_tokens and self.builder.is_templated(message.prompt.text)
        ):
            request = replace(request, raw_prompts=())
        files = await self.load_files(request.conversation.files, message.media_options, limit, ctx)
        if not files and message.ByteSize() < SMALL_REQUEST_BYTES:
            prompts = self._write_prompts(request, files, limit)
        else:
            prompts = await asyncio.to_thread(self._write_prompts, request, files, limit)
        if not all(prompt.tokens for prompt in prompts):
            raise invalid("messages", "the prompt is empty")
        if asked := request.truncate_prompt_tokens:
            kept = max(1, limit - request.least_answer) if asked < 0 else asked
            prompts = [_truncated(prompt, kept) for prompt in prompts]
        return PreparedRequest(request, prompts, files, limit)

    async def load_files(
        self, parts: Sequence[MediaPart], given: api.MediaOptions, limit: float, ctx: RequestContext
    ) -> Files:
        """Loads a request's files, which together may take up to `limit` tokens."""
        if not parts and not given.ByteSize():
            return []
        options = read_options(given, self.info.media_options, self.settings)
        if not self.media:
            raise invalid("media_options", f"{self.info.name} takes only text")
        return await self.media.load(parts, options, read_page_options(given), limit, ctx)

    def _write_prompts(self, request: ChatRequest, files: Files, limit: int) -> list[Prompt]:
        """Text that is sure to exceed `limit` tokens is refused without being tokenized."""
        paged = [[(page.plan, page.hashes) for page in file] for file in files]
        if request.raw_prompts:
            return [self._write_raw(raw, request, paged, limit) for raw in request.raw_prompts]
        if request.characters > limit * self.tokenizer.longest_token:
            raise too_long(f"{request.characters} characters", limit)
        chat = request.conversation
        if files:
            chat = chat.with_pages([len(file) for file in files])
        pages = [page for file in paged for page in file]
        return [self.builder.write(chat, pages, request.add_special_tokens)]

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
        prompt = self.builder.write_raw(
            raw[-most:], request.add_special_tokens, request.parse_special_tokens, files
        )
        # A tokenizer may have special tokens that the model lacks, or has only for files.
        placeholders = self.builder.placeholder_ids if prompt.items else ()
        for token in set(prompt.tokens):
            if token >= self.info.vocabulary_size and token not in placeholders:
                name = self.tokenizer.decode([token])
                raise invalid("prompt", f"spells the token {name}, which the model lacks")
        return prompt


def _truncated(prompt: Prompt, tokens: int) -> Prompt:
    if prompt.items and len(prompt.tokens) > tokens:
        raise invalid("truncate_prompt_tokens", "cannot cut a prompt that has files")
    return replace(prompt, tokens=prompt.tokens[-tokens:])
