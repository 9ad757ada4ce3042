"""The task of generating text from a chat or a prompt."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.errors import GrammarError
from triptych.runners.models.family import Generator
from triptych.services.gateway.errors import invalid, too_long
from triptych.services.gateway.generation import Backend, Job
from triptych.services.gateway.media.ahead import encode_ahead
from triptych.services.gateway.media.options import read_options
from triptych.services.gateway.media.reader import Media, MediaReader
from triptych.services.gateway.reply import Reply
from triptych.services.gateway.scope import Scope
from triptych.services.gateway.text.answer import Answer
from triptych.services.gateway.text.constraints import write_grammar
from triptych.services.gateway.text.prompt import Prompt, PromptWriter
from triptych.services.gateway.text.sections import Outline
from triptych.services.gateway.text.trials import Trials
from triptych.services.gateway.validation import ChatRequest, MediaPart, media_part, validate
from triptych.services.settings import Settings
from triptych.services.vocabulary import MAX_CHARACTERS_PER_TOKEN, Vocabulary


class Chat:
    def __init__(
        self, family: Generator, settings: Settings, info: api.ModelInfo, backend: Backend
    ) -> None:
        self._settings, self._info, self._backend = settings, info, backend
        self._vocabulary = Vocabulary(family.checkpoint)
        self._prompts = PromptWriter(family, self._vocabulary)
        self._trials = Trials(family.checkpoint, info.vocabulary_size)
        self._media = family.vision and MediaReader(family.vision, settings, backend.metrics)
        self._end_tokens = frozenset(family.checkpoint.end_tokens())

    async def tokenize(self, message: api.GenerateRequest, scope: Scope) -> api.TokenizeResponse:
        _, prompt, _, _ = await self._prepare(message, scope)
        return api.TokenizeResponse(token_ids=prompt.tokens)

    async def encode(self, message: api.EncodeRequest, scope: Scope) -> api.EncodeResponse:
        if not message.content or any(part.HasField("text") for part in message.content):
            raise invalid("content", "must be one or more files, and no text")
        parts = [media_part(f"content[{i}]", p, self._info) for i, p in enumerate(message.content)]
        media = await self._read_media(parts, message.media_options, math.inf, scope)
        return await encode_ahead(media, message.return_embeddings, self._backend.encodings, scope)

    async def begin(self, message: api.GenerateRequest, scope: Scope) -> Reply:
        request, prompt, media, context = await self._prepare(message, scope)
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
        outline = self._outline(request, prompt)
        grammar = await self._grammar(request, outline)
        stop_tokens = sampling.stop_token_ids | (set() if sampling.ignore_eos else self._end_tokens)
        answers = [
            Answer(
                self._vocabulary,
                min(room, sampling.max_tokens or room),
                stop_tokens,
                sampling.stops,
                logprobs=sampling.draw.top_logprobs is not None,
                min_tokens=sampling.min_tokens,
                continues=request.raw is not None or request.constraint is not None,
                outline=outline,
            )
            for _ in range(sampling.choices)
        ]
        timeline = scope.timeline
        timeline.add("prepare", timeline.gateway, timeline.arrived, length)
        draw = replace(
            sampling.draw,
            answer_start=length,
            barred_tokens=[token for token in stop_tokens if token < self._info.vocabulary_size],
            barred_until=length + sampling.min_tokens,
        )
        job = Job(prompt, [(file.hashes, file.units) for file in media], draw, grammar)
        reply = Reply(self._backend, scope, job, answers, [file.info for file in media])
        return scope.held.enter_context(contextlib.closing(reply))

    async def _prepare(
        self, message: api.GenerateRequest, scope: Scope
    ) -> tuple[ChatRequest, Prompt, list[Media], int]:
        """Also returns the context length that it must fit."""
        request, peers = validate(message, self._info, self._settings.limits), self._backend.peers
        context = await peers.wait_for("prefill or decode", peers.context_length)
        if request.characters > context * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(
                f"{request.characters} characters cannot fit a context of {context} tokens"
            )
        media = await self._read_media(request.chat.files, message.media_options, context, scope)
        if isinstance(request.raw, list):
            prompt = Prompt(request.raw)
        elif request.raw is not None:
            prompt = await asyncio.to_thread(self._prompts.write_raw, request.raw)
        else:
            files = [(file.plan, file.hashes) for file in media]
            prompt = await asyncio.to_thread(self._prompts.write, request.chat, files)
        return request, prompt, media, context

    async def _read_media(
        self, parts: Sequence[MediaPart], given: api.MediaOptions, room: float, scope: Scope
    ) -> list[Media]:
        if not parts and not given.ByteSize():
            return []
        options = read_options(given, self._info.media_options, self._settings)
        assert self._media, "a model without media has refused both files and options"
        return await self._media.read(parts, options, scope.namer, room, scope.ticket)

    def _outline(self, request: ChatRequest, prompt: Prompt) -> Outline:
        names = list(request.chat.callable)
        return replace(
            prompt.outline,
            syntax=self._prompts.calls if names else None,
            names=names,
            either=request.must_call or request.constraint is not None,
        )

    async def _grammar(self, request: ChatRequest, outline: Outline) -> str:
        if not request.constraint and not outline.syntax:
            return ""
        grammar = await asyncio.to_thread(write_grammar, request, outline, self._vocabulary)
        try:
            return await self._trials.approve(grammar)
        except GrammarError as error:
            fields = [request.constraint.kind] if request.constraint else []
            raise invalid(
                " or ".join(fields + ["tools"] * bool(outline.syntax)), str(error)
            ) from None

    async def close(self) -> None:
        self._trials.close()
        if self._media:
            await self._media.close()
