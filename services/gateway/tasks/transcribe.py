"""Transcribes an audio file: cuts it into windows, generates each one's text, and times it."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import replace

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import UnitData
from triptych.runners.interface.request import NO_END, MediaItem, SamplingParams, Unit
from triptych.runners.models.whisper.family import Whisper
from triptych.runners.models.whisper.tokens import TIMESTAMP_SECONDS
from triptych.services.config.settings import Limits
from triptych.services.gateway.media.audio import Samples, is_silent, read_windows
from triptych.services.gateway.output.processor import OutputProcessor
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


class TranscribeTask:
    """Holds what all of a speech model's transcription requests share."""

    def __init__(self, family: Whisper, limits: Limits, info: api.ModelInfo, pipeline: Pipeline):
        self.audio, self.special_tokens = family.audio, family.special_tokens
        self.tokenizer = Tokenizer(family.checkpoint)
        self.limits, self.info, self.pipeline = limits, info, pipeline


class Transcriber:
    """Transcribes one request. If that names no language, the first window with sound decides."""

    def __init__(
        self, task: TranscribeTask, request: api.TranscribeRequest, ctx: RequestContext
    ) -> None:
        self.task, self._ctx, self._special_tokens = task, ctx, task.special_tokens
        self._translate, self._timestamps = request.translate, request.timestamps
        known = self._special_tokens.languages
        self.language = request.language.lower() if known else "en"
        if request.language and request.language.lower() not in (known or ["en"]):
            names = " ".join(sorted(known) or ["en"])
            raise invalid("language", f"must be one of {names}, not {request.language[:40]!r}")
        if request.translate and not known:
            raise invalid("model", f"{task.info.name} knows only English, and cannot translate")
        sampling = api.Sampling(temperature=request.temperature, logprobs=request.timestamps)
        if request.HasField("seed"):
            sampling.seed = request.seed
        self._sampling_params = read_sampling(sampling, task.info).sampling_params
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
        rate, special = self.task.audio.rate, self._special_tokens
        if is_silent(samples, rate):
            return []
        context_length = await self.task.pipeline.peers.wait_for_context_length()
        unit = UnitData(samples.astype("<i2").tobytes(), (len(samples), 2))
        async with self._language_lock:
            self.language = self.language or await self._detect_language(unit)
        skipped = max(0, len(self._previous_tokens) - context_length // 2 + 1)
        previous = self._previous_tokens[skipped:]
        prompt = special.prompt(self.language, self._translate, self._timestamps, previous)
        max_tokens = context_length - len(prompt)
        choice = await self._generate(unit, prompt, self._sampling_params, max_tokens)
        segments, resume = self._split_segments(choice, start, len(samples) / rate)
        if MIN_RESUME_SECONDS <= resume <= len(samples) / rate - MIN_RESUME_SECONDS:
            rest = samples[round(resume * rate) :]
            segments += await self.transcribe_window(rest, start + resume)
        return segments

    async def _detect_language(self, unit: UnitData) -> str:
        special = self._special_tokens
        [token] = (await self._generate(unit, [special.start], SamplingParams(), 1)).token_ids
        return next(str(name) for name, id_ in special.languages.items() if id_ == token)

    async def _generate(
        self, unit: UnitData, prompt: list[int], params: SamplingParams, max_tokens: int
    ) -> api.Choice:
        task, (hashes, makers) = self.task, hash_units([unit], self._ctx.mm_hasher)
        item = MediaItem((Unit(hashes[0], 0, NO_END, task.audio.rows),))
        params = replace(params, answer_start=len(prompt))
        job = GenerationJob(Prompt(prompt, (item,)), [(hashes, makers)], params)
        stop_tokens, logprobs = [self._special_tokens.end], params.top_logprobs is not None
        output = OutputProcessor(task.tokenizer, max_tokens, stop_tokens, (), logprobs)
        with contextlib.closing(ResponseStream(task.pipeline, self._ctx, job, [output])) as stream:
            return (await stream.whole()).choices[0]

    def _split_segments(
        self, choice: api.Choice, start: float, seconds: float
    ) -> tuple[list[api.Segment], float]:
        """Splits a window's tokens into segments at their timestamps.

        If the model opened a segment and left it empty, also returns the time to resume from.
        """
        special, segments, words = self._special_tokens, list[api.Segment](), list[int]()
        logprobs = [token.chosen.logprob for token in choice.logprobs]
        mean_logprob = math.fsum(logprobs) / max(1, len(logprobs))
        opened, is_open = 0.0, False

        def close(end: float) -> None:
            text = b"".join(map(self.task.tokenizer.text_bytes, words)).decode(errors="replace")
            segment = api.Segment(text=text, token_ids=words, mean_logprob=mean_logprob)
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
