"""Generates text from a chat or prompts: validates, loads media, builds prompts, and starts."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from triptych.protos.internal import lm_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily
from triptych.services.config.settings import Settings
from triptych.services.gateway.media.options import read_options, read_page_options
from triptych.services.gateway.output.constraints import checked_grammar
from triptych.services.gateway.output.grammar_validator import GrammarValidator
from triptych.services.gateway.output.processor import OutputProcessor, token_logprobs
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import FileUnits
from triptych.services.gateway.pipeline.generation import GenerationJob, Pipeline
from triptych.services.gateway.pipeline.media_loader import LoadedMedia, MediaLoader
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.prompt.builder import Prompt, PromptBuilder
from triptych.services.gateway.request import validation
from triptych.services.gateway.request.errors import invalid, too_long
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.gateway.request.suppression import Suppression
from triptych.services.gateway.request.validation import ChatRequest, MediaPart
from triptych.services.gateway.tasks.encode import encode_media
from triptych.services.gateway.tasks.resume import Resumer
from triptych.services.tokenizer.end_tokens import end_token_ids
from triptych.services.tokenizer.tokenizer import Tokenizer

# A prompt this small is built on the event loop, in less time than a thread would take to start it.
SMALL_REQUEST_BYTES = 2048
RETURNED_ENTRY_BYTES = 128  # A returned prompt's token or logprob counts as so much of the request.

Files = list[list[LoadedMedia]]  # Each file's pages. Most files have one.


class GenerateTask:
    """Answers Generate requests, and Tokenize and Encode, which share their first steps."""

    def __init__(
        self, family: DecoderFamily, settings: Settings, info: api.ModelInfo, pipeline: Pipeline
    ) -> None:
        self._settings, self._info, self._pipeline = settings, info, pipeline
        self.tokenizer = Tokenizer(family.checkpoint)
        self._prompts = PromptBuilder(family, self.tokenizer, settings.chat_template)
        self._grammar_validator = GrammarValidator(family.checkpoint, info.vocabulary_size)
        self._media = family.processor and MediaLoader(family.processor, settings, pipeline)
        self._end_tokens = frozenset(end_token_ids(family.checkpoint, self.tokenizer))
        self._max_positions = family.decoder.max_positions
        self._suppression = Suppression(family.checkpoint, info.vocabulary_size)
        self._resumer = Resumer(info, self._end_tokens)
        # As transformers would save it now.
        self.tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast"} | {
            **family.checkpoint.read_json("tokenizer_config.json"),
            **self.tokenizer.named_tokens,
            "chat_template": self._prompts.chat_format.source or None,
        }

    async def begin(self, message: api.GenerateRequest, ctx: RequestContext) -> ResponseStream:
        """Starts generating, and returns the response's stream, which closes with the request."""
        resumed = self._resumer.read(message.resume, ctx) if message.HasField("resume") else None
        if resumed:
            ctx.timeline.request_id = resumed.request_id
        request, prompts, files, context_length = await self._prepare(message, ctx)
        sampling = request.sampling
        seed = resumed.seed if resumed else sampling.sampling_params.seed
        grammar, output_format = await checked_grammar(
            request,
            self._output_format(request, prompts[0]),
            self.tokenizer,
            self._grammar_validator,
        )
        stop_tokens = sampling.stop_token_ids | (set() if sampling.ignore_eos else self._end_tokens)
        banned = [token for token in stop_tokens if token < self._info.vocabulary_size]
        bad_sequences = self._bad_token_sequences(sampling.bad_words)
        prediction = await self._prediction_tokens(message.prediction, context_length)
        continues = bool(request.raw_prompts) or request.conversation.continue_final_message
        # No replica's answer is longer. A resumed one may come from a longer context than today's.
        longest = max(context_length, self._max_positions)
        jobs, outputs = list[GenerationJob](), list[OutputProcessor]()
        places = _draw_places(prompts, sampling.sampling_params.seeded)
        for prompt, place in zip(prompts, places, strict=True):
            length = len(prompt.tokens)
            asked = _least_answer(message)
            if length + asked > context_length:
                what = f"a prompt of {length} tokens and an answer of {asked}"
                raise too_long(what, context_length, prompt_tokens=length)
            outputs += (
                OutputProcessor(
                    self.tokenizer,
                    longest if sampling.max_tokens is None else min(longest, sampling.max_tokens),
                    stop_tokens,
                    sampling.stops,
                    logprobs=sampling.sampling_params.top_logprobs is not None,
                    min_tokens=sampling.min_tokens,
                    keep_first_space=continues or request.constraint is not None,
                    output_format=output_format,
                    skip_special_tokens=sampling.skip_special_tokens,
                    include_stop=sampling.include_stop,
                )
                for _ in range(sampling.choices)
            )
            params = replace(
                sampling.sampling_params,
                seed=seed,
                choice=place * sampling.choices,
                answer_start=length,
                banned_token_ids=banned,
                banned_until=length + sampling.min_tokens,
                bad_token_sequences=bad_sequences,
            )
            params = self._suppression.apply(params, prompt.tokens)
            own_outputs, on_prefill = outputs[-sampling.choices :], None
            if request.returns_prompt:
                entries = length * sampling.choices * (1 + (params.prompt_logprobs or 0))
                ctx.ticket.reserve(ctx.ticket.bytes + entries * RETURNED_ENTRY_BYTES)
                on_prefill = partial(self._return_prompt, request, len(jobs), prompt, own_outputs)
            units = list(map(_units, files))
            jobs.append(GenerationJob(prompt, units, params, grammar, on_prefill, prediction))
        if resumed:
            await self._resumer.restore(message, resumed, prompts, outputs, ctx.result.usage)
            self._pipeline.metrics.resumes.inc()
        for index, output in enumerate(outputs):
            output.fit(context_length - len(prompts[index // sampling.choices].tokens))
        tokens = sum(len(prompt.tokens) for prompt in prompts)
        ctx.timeline.end_preparation(tokens)
        media = [page.info for file in files for page in file]
        resume_token = partial(self._resumer.token, ctx, prompts, seed)
        stream = ResponseStream(
            self._pipeline, ctx, jobs, outputs, media, resume_token=resume_token
        )
        return ctx.held.enter_context(contextlib.closing(stream))

    async def _prepare(
        self, message: api.GenerateRequest, ctx: RequestContext
    ) -> tuple[ChatRequest, list[Prompt], Files, int]:
        """Returns the validated request, its prompts, its files, and the context length to fit."""
        request = validation.validate(message, self._info, self._settings)
        if message.prompt_files and not (
            request.parse_special_tokens and self._prompts.is_templated(message.prompt.text)
        ):
            request = replace(request, raw_prompts=())
        ctx.timeline.request_id = message.request_id or ctx.timeline.request_id
        limit = await self._pipeline.peers.wait_for_context_length()
        files = await self._load_media(
            request.conversation.files, message.media_options, limit, ctx
        )
        if not files and message.ByteSize() < SMALL_REQUEST_BYTES:
            prompts = self._write_prompts(request, files, limit)
        else:
            prompts = await asyncio.to_thread(self._write_prompts, request, files, limit)
        if not all(prompt.tokens for prompt in prompts):
            raise invalid("messages", "the prompt is empty")
        if kept := request.truncate_prompt_tokens:
            kept = max(1, limit - _least_answer(message)) if kept < 0 else kept
            prompts = [_truncated(prompt, kept) for prompt in prompts]
        return request, prompts, files, limit

    def _write_prompts(self, request: ChatRequest, files: Files, limit: int) -> list[Prompt]:
        """Text that is sure to exceed `limit` tokens is refused without being tokenized."""
        most = limit * self.tokenizer.longest_token
        paged = [[(page.plan, page.hashes) for page in file] for file in files]

        def write_raw(prompt: str | list[int]) -> Prompt:
            if isinstance(prompt, list):
                return Prompt(prompt)
            if len(prompt) > most and not request.truncate_prompt_tokens:
                raise too_long(f"{len(prompt)} characters", limit)
            special = request.add_special_tokens, request.parse_special_tokens
            written = self._prompts.write_raw(prompt[-most:], *special, paged)
            self._check_spelled_tokens(written)
            return written

        if request.raw_prompts:
            return list(map(write_raw, request.raw_prompts))
        if request.characters > most:
            raise too_long(f"{request.characters} characters", limit)
        chat = (
            request.conversation.with_pages(list(map(len, files)))
            if files
            else request.conversation
        )
        pages = [page for file in paged for page in file]
        return [self._prompts.write(chat, pages, request.add_special_tokens)]

    def _check_spelled_tokens(self, prompt: Prompt) -> None:
        """A tokenizer may have special tokens that the model lacks, or has only for files."""
        placeholders = self._prompts.placeholder_ids if prompt.items else ()
        for token in set(prompt.tokens):
            if token >= self._info.vocabulary_size and token not in placeholders:
                name = self.tokenizer.decode([token])
                raise invalid("prompt", f"spells the token {name}, which the model lacks")

    async def _load_media(
        self, parts: Sequence[MediaPart], given: api.MediaOptions, limit: float, ctx: RequestContext
    ) -> Files:
        """Loads a request's files, which together may take up to `limit` tokens."""
        if not parts and not given.ByteSize():
            return []
        options = read_options(given, self._info.media_options, self._settings)
        if not self._media:
            raise invalid("media_options", f"{self._info.name} takes only text")
        pages = read_page_options(given)
        return await self._media.load(parts, options, pages, limit, ctx)

    def _output_format(self, request: ChatRequest, prompt: Prompt) -> OutputFormat:
        names = list(request.conversation.allowed_tools)
        syntax = self._prompts.chat_format.tool_call_syntax if names else None
        either = request.must_call or request.constraint is not None
        return replace(
            prompt.output_format, tool_call_syntax=syntax, tool_names=names, text_or_calls=either
        )

    async def _prediction_tokens(self, text: str, context_length: int) -> list[int]:
        """What no answer could reach is left out."""
        if not text:
            return []
        text = text[: context_length * self.tokenizer.longest_token]
        tokens = await asyncio.to_thread(self.tokenizer.encode, text)
        return [token for token in tokens[:context_length] if token < self._info.vocabulary_size]

    def _bad_token_sequences(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's tokens, at the start of a text and after a space."""
        forms = [space + word.lstrip() for word in words if word.strip() for space in ("", " ")]
        sequences = filter(None, map(self.tokenizer.encode, forms))
        return [tokens for tokens in sequences if tokens[-1] < self._info.vocabulary_size]

    def _return_prompt(
        self,
        request: ChatRequest,
        index: int,
        prompt: Prompt,
        outputs: Sequence[OutputProcessor],
        message: lm_pb2.Tokens,
    ) -> None:
        given = request.raw_prompts[index] if request.raw_prompts else None
        as_given = isinstance(given, str) and not request.truncate_prompt_tokens
        text = str(given) if as_given else self.tokenizer.decode(prompt.tokens)
        returned = api.ReturnedPrompt(token_ids=prompt.tokens, text=text)
        if request.sampling.sampling_params.prompt_logprobs is not None:
            scored = lm_pb2.SampledToken(id=prompt.tokens[0]), *message.prompt_logprobs
            returned.logprobs.extend(token_logprobs(token, self.tokenizer) for token in scored)
        for output in outputs:
            output.return_prompt(returned)

    async def tokenize(
        self, message: api.GenerateRequest, ctx: RequestContext
    ) -> api.TokenizeResponse:
        if message.prompts:
            raise invalid("prompts", "only one prompt can be tokenized at a time")
        if message.HasField("prompt") and not message.prompt.ByteSize():  # No model could take it.
            adds = message.add_special_tokens or not message.HasField("add_special_tokens")
            return api.TokenizeResponse(token_ids=self.tokenizer.encode("", adds))
        _, [prompt], _, _ = await self._prepare(message, ctx)
        return api.TokenizeResponse(token_ids=prompt.tokens)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        validation.check_token_ids("tokens", token_ids, self._info)
        return await asyncio.to_thread(self.tokenizer.decode, token_ids)

    async def encode(self, message: api.EncodeRequest, ctx: RequestContext) -> api.EncodeResponse:
        if not message.content or any(part.HasField("text") for part in message.content):
            raise invalid("content", "must be one or more files, and no text")
        content = enumerate(message.content)
        parts = [validation.media_part(f"content[{i}]", part, self._info) for i, part in content]
        files = await self._load_media(parts, message.media_options, math.inf, ctx)
        for part, file in zip(parts, files, strict=True):
            if len(file) > 1:
                cause = f"a handle stands for one page, not {len(file)}; choose one with `pages`"
                raise invalid(part.field, cause)
        media = [page for [page] in files]
        return await encode_media(media, message.return_embeddings, self._pipeline, ctx)

    async def close(self) -> None:
        self._grammar_validator.close()
        if self._media:
            await self._media.close()


def _least_answer(message: api.GenerateRequest) -> int:
    """The room that the context must have after the prompt. A default max_tokens is cut to fit."""
    required = 0 if message.fit_max_tokens else message.sampling.max_tokens
    return required or message.sampling.min_tokens or 1


def _draw_places(prompts: Sequence[Prompt], seeded: bool) -> list[int]:
    """Numbers the prompts, so that each one's answers have random numbers of their own.

    A client's seed gives a prompt the answers that it would get alone, so only repeats count then.
    """
    if not seeded:
        return list(range(len(prompts)))
    tokens = [prompt.tokens for prompt in prompts]
    return [tokens[:index].count(own) for index, own in enumerate(tokens)]


def _truncated(prompt: Prompt, tokens: int) -> Prompt:
    if prompt.items and len(prompt.tokens) > tokens:
        raise invalid("truncate_prompt_tokens", "cannot cut a prompt that has files")
    return replace(prompt, tokens=prompt.tokens[-tokens:])


def _units(pages: Sequence[LoadedMedia]) -> FileUnits:
    return [h for page in pages for h in page.hashes], [u for page in pages for u in page.units]
