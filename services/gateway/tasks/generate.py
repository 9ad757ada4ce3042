"""Generates text from a chat or a prompt: validates, loads media, builds the prompt, and starts."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.media import MediaPlan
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
from triptych.services.gateway.request import validation
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.gateway.request.validation import ChatRequest, MediaPart
from triptych.services.gateway.tasks.encode import encode_media
from triptych.services.tokenizer.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer

# A prompt this small is built on the event loop, in less time than a thread would take to start it.
SMALL_REQUEST_BYTES = 2048


class GenerateTask:
    """Answers Generate requests, and Tokenize and Encode, which share their first steps."""

    def __init__(
        self, family: DecoderFamily, settings: Settings, info: api.ModelInfo, pipeline: Pipeline
    ) -> None:
        self._settings, self._info, self._pipeline = settings, info, pipeline
        self._tokenizer = Tokenizer(family.checkpoint)
        self._prompts = PromptBuilder(family, self._tokenizer)
        self._grammar_validator = GrammarValidator(family.checkpoint, info.vocabulary_size)
        self._media = family.processor and MediaLoader(family.processor, settings, pipeline.metrics)
        self._end_tokens = frozenset(family.checkpoint.end_tokens())

    async def begin(self, message: api.GenerateRequest, ctx: RequestContext) -> ResponseStream:
        """Starts generating, and returns the response's stream, which closes with the request."""
        request, prompt, media, context_length = await self._prepare(message, ctx)
        sampling, length = request.sampling, len(prompt.tokens)
        if not length:
            raise invalid("messages", "the prompt is empty")
        # A max_tokens from the request must fit the context. A default one is cut to fit.
        asked = message.sampling.max_tokens or sampling.min_tokens or 1
        if asked > (tokens_left := context_length - length):
            sizes = f"a prompt of {length} tokens and an answer of {asked}"
            raise too_long(f"{sizes} exceed the context length of {context_length}")

        output_format = self._output_format(request, prompt)
        grammar = await self._build_grammar(request, output_format)
        stop_tokens = sampling.stop_token_ids | (set() if sampling.ignore_eos else self._end_tokens)
        outputs = [
            OutputProcessor(
                self._tokenizer,
                min(tokens_left, sampling.max_tokens or tokens_left),
                stop_tokens,
                sampling.stops,
                logprobs=sampling.sampling_params.top_logprobs is not None,
                min_tokens=sampling.min_tokens,
                keep_first_space=request.raw_prompt is not None or request.constraint is not None,
                output_format=output_format,
            )
            for _ in range(sampling.choices)
        ]
        ctx.timeline.add("prepare", ctx.timeline.gateway, ctx.timeline.arrived, length)

        params = replace(
            sampling.sampling_params,
            answer_start=length,
            banned_token_ids=[token for token in stop_tokens if token < self._info.vocabulary_size],
            banned_until=length + sampling.min_tokens,
        )
        job = GenerationJob(prompt, [(file.hashes, file.units) for file in media], params, grammar)
        stream = ResponseStream(self._pipeline, ctx, job, outputs, [file.info for file in media])
        return ctx.held.enter_context(contextlib.closing(stream))

    async def _prepare(
        self, message: api.GenerateRequest, ctx: RequestContext
    ) -> tuple[ChatRequest, Prompt, list[LoadedMedia], int]:
        """Returns the validated request, its prompt, its files, and the context length to fit."""
        request = validation.validate(message, self._info, self._settings.limits)
        limit = await self._pipeline.peers.wait_for_context_length()
        if (characters := request.characters) > limit * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(f"{characters} characters cannot fit a context of {limit} tokens")
        media = await self._load_media(
            request.conversation.files, message.media_options, limit, ctx
        )
        files = [(file.plan, file.hashes) for file in media]
        if not files and message.ByteSize() < SMALL_REQUEST_BYTES:
            prompt = self._write_prompt(request, files)
        else:
            prompt = await asyncio.to_thread(self._write_prompt, request, files)
        return request, prompt, media, limit

    def _write_prompt(
        self, request: ChatRequest, files: Sequence[tuple[MediaPlan, Sequence[bytes]]]
    ) -> Prompt:
        if isinstance(request.raw_prompt, list):
            return Prompt(request.raw_prompt)
        if request.raw_prompt is not None:
            return self._prompts.write_raw(request.raw_prompt)
        return self._prompts.write(request.conversation, files)

    async def _load_media(
        self, parts: Sequence[MediaPart], given: api.MediaOptions, limit: float, ctx: RequestContext
    ) -> list[LoadedMedia]:
        """Loads a request's files, which together may take up to `limit` tokens."""
        if not parts and not given.ByteSize():
            return []
        options = read_options(given, self._info.media_options, self._settings)
        assert self._media, "a model without media has refused both files and options"
        return await self._media.load(parts, options, ctx.mm_hasher, limit, ctx.ticket)

    def _output_format(self, request: ChatRequest, prompt: Prompt) -> OutputFormat:
        names = list(request.conversation.allowed_tools)
        syntax = self._prompts.tool_call_syntax if names else None
        either = request.must_call or request.constraint is not None
        return replace(
            prompt.output_format, tool_call_syntax=syntax, tool_names=names, text_or_calls=either
        )

    async def _build_grammar(self, request: ChatRequest, output_format: OutputFormat) -> str:
        """Returns the answer's validated grammar, or "" if it has no constraint and no tools."""
        if not request.constraint and not output_format.tool_call_syntax:
            return ""
        grammar = await asyncio.to_thread(build_grammar, request, output_format, self._tokenizer)
        try:
            return await self._grammar_validator.validate(grammar)
        except GrammarError as error:
            fields = [request.constraint.kind] if request.constraint else []
            fields += ["tools"] if output_format.tool_call_syntax else []
            raise invalid(" or ".join(fields), str(error)) from None

    async def tokenize(
        self, message: api.GenerateRequest, ctx: RequestContext
    ) -> api.TokenizeResponse:
        _, prompt, _, _ = await self._prepare(message, ctx)
        return api.TokenizeResponse(token_ids=prompt.tokens)

    async def encode(self, message: api.EncodeRequest, ctx: RequestContext) -> api.EncodeResponse:
        if not message.content or any(part.HasField("text") for part in message.content):
            raise invalid("content", "must be one or more files, and no text")
        content = enumerate(message.content)
        parts = [validation.media_part(f"content[{i}]", part, self._info) for i, part in content]
        media = await self._load_media(parts, message.media_options, math.inf, ctx)
        return await encode_media(media, message.return_embeddings, self._pipeline, ctx)

    async def close(self) -> None:
        self._grammar_validator.close()
        if self._media:
            await self._media.close()
