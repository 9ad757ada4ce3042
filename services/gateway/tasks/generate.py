"""The task of generating text from a chat or a prompt."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import GrammarError
from triptych.services.config.settings import Settings
from triptych.services.gateway.media.loader import LoadedMedia, MediaLoader
from triptych.services.gateway.media.options import read_options
from triptych.services.gateway.output.grammar import build_grammar
from triptych.services.gateway.output.grammar_validator import GrammarValidator
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.generation import GenerationJob, Pipeline
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.prompt.builder import Prompt, PromptBuilder
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.gateway.request.validation import (
    ChatRequest,
    MediaPart,
    media_part,
    validate,
)
from triptych.services.gateway.tasks.encode import encode_media
from triptych.services.tokenizer.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer


class GenerateTask:
    def __init__(
        self, family: DecoderFamily, settings: Settings, info: api.ModelInfo, pipeline: Pipeline
    ) -> None:
        self._settings, self._info, self._pipeline = settings, info, pipeline
        self._tokenizer = Tokenizer(family.checkpoint)
        self._prompts = PromptBuilder(family, self._tokenizer)
        self._grammar_validator = GrammarValidator(family.checkpoint, info.vocabulary_size)
        self._media = family.processor and MediaLoader(family.processor, settings, pipeline.metrics)
        self._end_tokens = frozenset(family.checkpoint.end_tokens())

    async def tokenize(
        self, message: api.GenerateRequest, ctx: RequestContext
    ) -> api.TokenizeResponse:
        _, prompt, _, _ = await self._prepare(message, ctx)
        return api.TokenizeResponse(token_ids=prompt.tokens)

    async def encode(self, message: api.EncodeRequest, ctx: RequestContext) -> api.EncodeResponse:
        if not message.content or any(part.HasField("text") for part in message.content):
            raise invalid("content", "must be one or more files, and no text")
        parts = [media_part(f"content[{i}]", p, self._info) for i, p in enumerate(message.content)]
        media = await self._read_media(parts, message.media_options, math.inf, ctx)
        return await encode_media(media, message.return_embeddings, self._pipeline.coordinator, ctx)

    async def begin(self, message: api.GenerateRequest, ctx: RequestContext) -> ResponseStream:
        request, prompt, media, context = await self._prepare(message, ctx)
        sampling, length, room = request.sampling, len(prompt.tokens), context - len(prompt.tokens)
        if not length:
            raise invalid("messages", "the prompt is empty")
        # A default, unlike a request, is cut to fit.
        asked = message.sampling.max_tokens or sampling.min_tokens or 1
        if asked > room:
            raise too_long(
                f"a prompt of {length} tokens and an answer of {asked} exceed "
                f"the context length of {context}"
            )
        output_format = self._output_format(request, prompt)
        grammar = await self._grammar(request, output_format)
        stop_tokens = sampling.stop_token_ids | (set() if sampling.ignore_eos else self._end_tokens)
        answers = [
            OutputProcessor(
                self._tokenizer,
                min(room, sampling.max_tokens or room),
                stop_tokens,
                sampling.stops,
                logprobs=sampling.sampling_params.top_logprobs is not None,
                min_tokens=sampling.min_tokens,
                continues=request.raw is not None or request.constraint is not None,
                output_format=output_format,
            )
            for _ in range(sampling.choices)
        ]
        timeline = ctx.timeline
        timeline.add("prepare", timeline.gateway, timeline.arrived, length)
        params = replace(
            sampling.sampling_params,
            answer_start=length,
            banned_token_ids=[token for token in stop_tokens if token < self._info.vocabulary_size],
            banned_until=length + sampling.min_tokens,
        )
        job = GenerationJob(prompt, [(file.hashes, file.units) for file in media], params, grammar)
        reply = ResponseStream(self._pipeline, ctx, job, answers, [file.info for file in media])
        return ctx.held.enter_context(contextlib.closing(reply))

    async def _prepare(
        self, message: api.GenerateRequest, ctx: RequestContext
    ) -> tuple[ChatRequest, Prompt, list[LoadedMedia], int]:
        """Also returns the context length that it must fit."""
        request, peers = validate(message, self._info, self._settings.limits), self._pipeline.peers
        context = await peers.wait_for("prefill or decode", peers.context_length)
        if request.characters > context * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(
                f"{request.characters} characters cannot fit a context of {context} tokens"
            )
        media = await self._read_media(request.chat.files, message.media_options, context, ctx)
        if isinstance(request.raw, list):
            prompt = Prompt(request.raw)
        elif request.raw is not None:
            prompt = await asyncio.to_thread(self._prompts.write_raw, request.raw)
        else:
            files = [(file.plan, file.hashes) for file in media]
            prompt = await asyncio.to_thread(self._prompts.write, request.chat, files)
        return request, prompt, media, context

    async def _read_media(
        self, parts: Sequence[MediaPart], given: api.MediaOptions, room: float, ctx: RequestContext
    ) -> list[LoadedMedia]:
        if not parts and not given.ByteSize():
            return []
        options = read_options(given, self._info.media_options, self._settings)
        assert self._media, "a model without media has refused both files and options"
        return await self._media.read(parts, options, ctx.mm_hasher, room, ctx.ticket)

    def _output_format(self, request: ChatRequest, prompt: Prompt) -> OutputFormat:
        names = list(request.chat.callable)
        return replace(
            prompt.output_format,
            syntax=self._prompts.calls if names else None,
            names=names,
            either=request.must_call or request.constraint is not None,
        )

    async def _grammar(self, request: ChatRequest, output_format: OutputFormat) -> str:
        if not request.constraint and not output_format.syntax:
            return ""
        grammar = await asyncio.to_thread(build_grammar, request, output_format, self._tokenizer)
        try:
            return await self._grammar_validator.approve(grammar)
        except GrammarError as error:
            fields = [request.constraint.kind] if request.constraint else []
            raise invalid(
                " or ".join(fields + ["tools"] * bool(output_format.syntax)), str(error)
            ) from None

    async def close(self) -> None:
        self._grammar_validator.close()
        if self._media:
            await self._media.close()
