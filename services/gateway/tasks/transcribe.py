"""Transcribes an audio file: cuts it into windows, generates each one's text, and times it."""

import asyncio
import contextlib
import itertools
import math
import re
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace

from triptych.protos.internal import lm_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import UnitData
from triptych.runners.interface.request import NO_END, MediaItem, SamplingParams, Unit
from triptych.runners.models.whisper.family import Whisper
from triptych.runners.models.whisper.tokens import TIMESTAMP_SECONDS
from triptych.services.config.settings import Limits
from triptych.services.gateway.media.audio import Samples, is_silent, read_windows
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.output.words import group_words
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import hash_units
from triptych.services.gateway.pipeline.generation import GenerationJob, Pipeline
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.prompt.builder import Prompt
from triptych.services.gateway.request.errors import MediaError, bad_media, invalid
from triptych.services.gateway.request.sampling import read_sampling
from triptych.services.tokenizer.tokenizer import Tokenizer

# One request runs this many windows at once: enough to spread over encoders, at a megabyte each.
MAX_RUNNING_WINDOWS = 8
# A prompt is cut to this many characters before it is tokenised, and then to half of the context.
MAX_PROMPT_CHARACTERS = 4096
# A window is resumed at an unfinished segment only if this much audio lies on each side of it.
MIN_RESUME_SECONDS = 1.0
# Whisper's test for a window with no speech: the model says so, and doubts the words that it wrote.
NO_SPEECH_PROBABILITY, DOUBTFUL_LOGPROB = 0.6, -1.0


class TranscribeTask:
    """Holds what all of a speech model's transcription requests share."""

    def __init__(self, family: Whisper, limits: Limits, info: api.ModelInfo, pipeline: Pipeline):
        self.audio, self.special_tokens = family.audio, family.special_tokens
        self.tokenizer = Tokenizer(family.checkpoint)
        self.limits, self.info, self.pipeline = limits, info, pipeline


class Transcriber:
    """Transcribes one request. If that names no language, the first window with speech decides."""

    def __init__(
        self, task: TranscribeTask, request: api.TranscribeRequest, ctx: RequestContext
    ) -> None:
        self.task, self._ctx, self._special_tokens = task, ctx, task.special_tokens
        self._translate, self._times_words = request.translate, request.word_timestamps
        self._timestamps = request.timestamps or request.word_timestamps
        known = self._special_tokens.languages
        language = re.split("[-_]", request.language.strip().lower())[0]  # As in "en-US".
        self.language = language if known else "en"
        if language and language not in (known or ["en"]):
            names = " ".join(sorted(known) or ["en"])
            raise invalid("language", f"must be one of {names}, not {request.language[:40]!r}")
        if request.translate and not known:
            raise invalid("model", f"{task.info.name} knows only English, and cannot translate")
        sampling = api.Sampling(temperature=request.temperature, logprobs=True, prompt_logprobs=0)
        if request.HasField("seed"):
            sampling.seed = request.seed
        params = read_sampling(sampling, task.info).sampling_params
        self._sampling_params = replace(params, scored_token_id=self._special_tokens.no_speech)
        previous = task.tokenizer.escape(request.prompt[-MAX_PROMPT_CHARACTERS:].strip())
        self._previous_tokens = task.tokenizer.encode(f" {previous}") if previous else []
        self._language_lock, self.seconds = asyncio.Lock(), 0.0

    async def whole(self, file: bytes) -> api.Transcript:
        async with contextlib.aclosing(self.segments(file)) as stream:
            segments = [segment async for segment in stream]
        return api.Transcript(
            text="".join(segment.text for segment in segments).strip(),
            language=self.language,
            seconds=self.seconds,
            segments=segments,
            usage=self._ctx.result.usage,
        )

    async def segments(self, file: bytes) -> AsyncGenerator[api.Segment, None]:
        """Yields a file's segments in order, while later windows are being transcribed."""
        audio, running = self.task.audio, deque[asyncio.Task[list[api.Segment]]]()
        windows = read_windows(file, audio.rate, audio.samples, self.task.limits)
        try:
            while (window := await asyncio.to_thread(next, windows, None)) is not None or running:
                if window is not None:
                    work = self.transcribe_window(window, self.seconds)
                    running.append(asyncio.create_task(work))
                    self.seconds += len(window) / audio.rate
                if window is None or len(running) == MAX_RUNNING_WINDOWS or running[0].done():
                    for segment in await running.popleft():
                        yield segment
        except MediaError as error:
            raise bad_media("file", error) from None
        finally:
            for task in running:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Otherwise asyncio logs it as never retrieved.

    async def transcribe_window(self, samples: Samples, start: float) -> list[api.Segment]:
        """Transcribes up to one window of audio, which begins `start` seconds into the request."""
        rate = self.task.audio.rate
        if is_silent(samples, rate):
            return []
        unit = UnitData(samples.astype("<i2").tobytes(), (len(samples), 2))
        async with self._language_lock:
            language = self.language or await self._detect_language(unit)
        window = await self._decode(unit, language)
        if not window:
            return []
        self.language = self.language or language
        segments, resume = self._split_segments(*window, start, len(samples) / rate)
        if self._times_words:
            await self._time_words(unit, segments, start)
        if MIN_RESUME_SECONDS <= resume <= len(samples) / rate - MIN_RESUME_SECONDS:
            rest = samples[round(resume * rate) :]
            segments += await self.transcribe_window(rest, start + resume)
        return segments

    async def _detect_language(self, unit: UnitData) -> str:
        """Returns a window's language, and keeps it for the request if the window has speech."""
        special = self._special_tokens
        params = replace(self._sampling_params, temperature=0)
        choice, prefill = await self._generate(unit, [special.start], params, 1)
        language = next(str(n) for n, id_ in special.languages.items() if [id_] == choice.token_ids)
        if math.exp(prefill.prompt_logprobs[0].logprob) <= NO_SPEECH_PROBABILITY:
            self.language = language
        return language

    async def _decode(self, unit: UnitData, language: str) -> tuple[api.Choice, api.Segment] | None:
        """Returns a window's tokens, and the figures that its segments share; or None if it has
        no speech."""
        special = self._special_tokens
        context_length = await self.task.pipeline.peers.wait_for_context_length()
        skipped = max(0, len(self._previous_tokens) - context_length // 2 + 1)
        previous = self._previous_tokens[skipped:]
        prompt = special.prompt(language, self._translate, self._timestamps, previous)
        max_tokens = context_length - len(prompt)
        choice, prefill = await self._generate(unit, prompt, self._sampling_params, max_tokens)
        logprobs = [token.chosen.logprob for token in choice.logprobs]
        text = self._text(choice.token_ids).strip().encode()
        at_start = prefill.prompt_logprobs[prompt.index(special.start)]
        figures = api.Segment(
            mean_logprob=math.fsum(logprobs) / len(logprobs),
            no_speech_probability=math.exp(at_start.logprob),
            compression_ratio=len(text) / len(zlib.compress(text)),
        )
        unsure = figures.mean_logprob < DOUBTFUL_LOGPROB
        if unsure and figures.no_speech_probability > NO_SPEECH_PROBABILITY:
            return None
        return choice, figures

    async def _time_words(self, unit: UnitData, segments: list[api.Segment], start: float) -> None:
        """Has the model read the window's text again, and say where it attends at each token."""
        special = self._special_tokens
        tokens = [token for segment in segments for token in segment.token_ids]
        opening = special.prompt(self.language, self._translate, False, [])
        room = await self.task.pipeline.peers.wait_for_context_length() - len(opening) - 2
        rows = max(1, round(unit.shape[0] / self.task.audio.rate / TIMESTAMP_SECONDS))
        prompt, params = [*opening, *tokens[:room], special.end], SamplingParams(aligned_rows=rows)
        token_rows = (await self._generate(unit, prompt, params, 0))[1].token_rows[len(opening) :]
        token_rows += token_rows[-1:] * len(tokens[room:])
        spans = itertools.pairwise(start + row * TIMESTAMP_SECONDS for row in token_rows)
        for segment in segments:
            timed = ((self.task.tokenizer.text_bytes(t), *next(spans)) for t in segment.token_ids)
            segment.words.extend(group_words(timed, "en" if self._translate else self.language))

    async def _generate(
        self, unit: UnitData, prompt: list[int], params: SamplingParams, max_tokens: int
    ) -> tuple[api.Choice, lm_pb2.Tokens]:
        """Returns the answer, and the message with the prompt's outputs."""
        task, (hashes, makers) = self.task, hash_units([unit], self._ctx.mm_hasher)
        item = MediaItem((Unit(hashes[0], 0, NO_END, task.audio.rows),))
        params, prefill = replace(params, answer_start=len(prompt)), lm_pb2.Tokens()
        job = GenerationJob(
            Prompt(prompt, (item,)), [(hashes, makers)], params, "", prefill.CopyFrom
        )
        stop_tokens, logprobs = [self._special_tokens.end], params.top_logprobs is not None
        output = OutputProcessor(task.tokenizer, max_tokens, stop_tokens, (), logprobs)
        with contextlib.closing(
            ResponseStream(task.pipeline, self._ctx, [job], [output])
        ) as stream:
            return (await stream.whole()).choices[0], prefill

    def _text(self, tokens: Iterable[int]) -> str:
        words = (token for token in tokens if token < self._special_tokens.end)
        return b"".join(map(self.task.tokenizer.text_bytes, words)).decode(errors="replace")

    def _split_segments(
        self, choice: api.Choice, figures: api.Segment, start: float, seconds: float
    ) -> tuple[list[api.Segment], float]:
        """Splits a window's tokens into segments at their timestamps.

        If the model opened a segment and left it empty, also returns the time to resume from.
        """
        special, segments, words = self._special_tokens, list[api.Segment](), list[int]()
        opened, is_open = 0.0, False

        def close(end: float) -> None:
            segment = api.Segment(text=self._text(words), token_ids=words)
            segment.MergeFrom(figures)
            segment.start_seconds, segment.end_seconds = start + opened, start + end
            segments.append(segment)

        for token in choice.token_ids:
            if token >= special.first_timestamp and self._timestamps:
                time = min(seconds, (token - special.first_timestamp) * TIMESTAMP_SECONDS)
                if not (is_open := not words):
                    close(time)
                opened, words = time, []
            elif token < special.end:
                words.append(token)
        if words:
            close(seconds)
        return segments, opened if is_open and not words else 0.0
