"""Turns windows of sound into timed text. Each window is a generation of its own."""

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
from triptych.services.gateway.pipeline.generation import GenerationJob, Pipeline
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.prompt.builder import Prompt
from triptych.services.gateway.request.errors import MediaError, bad_media, invalid
from triptych.services.gateway.request.sampling import read_sampling
from triptych.services.runtime.identity import content_digest
from triptych.services.tokenizer.tokenizer import Tokenizer

WINDOWS_AT_ONCE = 8  # For one request: enough to spread over encoders, at a megabyte each.
PROMPT_CHARACTERS = 4096  # More than the half of the context that is kept of a prompt.
LEAST_REST_SECONDS = 1.0


class TranscribeTask:
    """What a model's transcriptions share."""

    def __init__(self, family: Whisper, limits: Limits, info: api.ModelInfo, pipeline: Pipeline):
        self.audio, self.special_tokens, self.tokenizer = (
            family.audio,
            family.special_tokens,
            Tokenizer(family.checkpoint),
        )
        self.limits, self.info, self.pipeline = limits, info, pipeline


class Transcriber:
    """One request's. Unless it names a language, its first window with sound decides."""

    def __init__(
        self, speech: TranscribeTask, request: api.TranscribeRequest, ctx: RequestContext
    ) -> None:
        self.speech, self._ctx, self._special_tokens = speech, ctx, speech.special_tokens
        self._translate, self._timed = request.translate, request.timestamps
        known = self._special_tokens.languages
        self.language = request.language.lower() if known else "en"
        if request.language and request.language.lower() not in (known or ["en"]):
            cause = (
                f"must be one of {' '.join(sorted(known) or ['en'])}, not {request.language[:40]!r}"
            )
            raise invalid("language", cause)
        if request.translate and not known:
            raise invalid("model", f"{speech.info.name} knows only English, and cannot translate")
        sampling = api.Sampling(temperature=request.temperature, logprobs=request.timestamps)
        if request.HasField("seed"):
            sampling.seed = request.seed
        self._sampling_params = read_sampling(sampling, speech.info).sampling_params
        earlier = speech.tokenizer.escape(request.prompt[-PROMPT_CHARACTERS:].strip())
        self._earlier = speech.tokenizer.encode(f" {earlier}") if earlier else []
        self._detecting, self.seconds = asyncio.Lock(), 0.0

    async def whole(self, file: bytes) -> api.Transcript:
        async with contextlib.aclosing(self.segments(file)) as coming:
            return self.transcript([segment async for segment in coming])

    def transcript(self, segments: list[api.Segment]) -> api.Transcript:
        return api.Transcript(
            text="".join(segment.text for segment in segments).strip(),
            language=self.language,
            seconds=self.seconds,
            segments=segments,
            usage=self._ctx.result.usage,
        )

    async def segments(self, file: bytes) -> AsyncGenerator[api.Segment, None]:
        """In order, while later windows are at work."""
        kind, running = self.speech.audio, deque[asyncio.Task[list[api.Segment]]]()
        windows = read_windows(file, kind.rate, kind.samples, self.speech.limits)
        try:
            while (window := await asyncio.to_thread(next, windows, None)) is not None or running:
                if window is not None:
                    running.append(asyncio.create_task(self.window(window, self.seconds)))
                    self.seconds += len(window) / kind.rate
                if window is None or len(running) == WINDOWS_AT_ONCE or running[0].done():
                    for segment in await running.popleft():
                        yield segment
        except MediaError as error:
            raise bad_media("file", error) from None
        finally:
            for task in running:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Nobody is left to hear of a failure.

    async def window(self, samples: Samples, start: float) -> list[api.Segment]:
        rate, special_tokens, peers = (
            self.speech.audio.rate,
            self._special_tokens,
            self.speech.pipeline.peers,
        )
        if is_silent(samples, rate):
            return []
        context = await peers.wait_for("prefill or decode", peers.context_length)
        unit = UnitData(samples.astype("<i2").tobytes(), (len(samples), 2))
        async with self._detecting:
            if not self.language:
                [found] = (
                    await self._generate(unit, [special_tokens.start], SamplingParams(), 1)
                ).token_ids
                self.language = next(
                    name for name, id_ in special_tokens.languages.items() if id_ == found
                )
        earlier = self._earlier[max(0, len(self._earlier) - context // 2 + 1) :]
        prompt = special_tokens.prompt(self.language, self._translate, self._timed, earlier)
        choice = await self._generate(unit, prompt, self._sampling_params, context - len(prompt))
        segments, resume = self._split(choice, start, len(samples) / rate)
        if LEAST_REST_SECONDS <= resume <= len(samples) / rate - LEAST_REST_SECONDS:
            segments += await self.window(samples[round(resume * rate) :], start + resume)
        return segments

    async def _generate(
        self, unit: UnitData, prompt: list[int], params: SamplingParams, room: int
    ) -> api.Choice:
        async def make() -> UnitData:
            return unit

        speech, mm_hash = self.speech, self._ctx.mm_hasher.mm_hash(content_digest(unit))
        item = MediaItem((Unit(mm_hash, 0, NO_END, speech.audio.rows),))
        job = GenerationJob(
            Prompt(prompt, (item,)),
            [([mm_hash], [make])],
            replace(params, answer_start=len(prompt)),
        )
        answer = OutputProcessor(
            speech.tokenizer, room, [self._special_tokens.end], (), params.top_logprobs is not None
        )
        with contextlib.closing(ResponseStream(speech.pipeline, self._ctx, job, [answer])) as reply:
            return (await reply.whole()).choices[0]

    def _split(
        self, choice: api.Choice, start: float, seconds: float
    ) -> tuple[list[api.Segment], float]:
        """Also returns the time to go on from, if the model opened a segment and left it."""
        special_tokens, segments, words = self._special_tokens, list[api.Segment](), list[int]()
        logprobs = [token.chosen.logprob for token in choice.logprobs]
        opened, is_open = 0.0, False

        def close(end: float) -> None:
            text = b"".join(map(self.speech.tokenizer.text_bytes, words)).decode(errors="replace")
            segments.append(
                api.Segment(
                    start_seconds=start + opened,
                    end_seconds=start + end,
                    text=text,
                    token_ids=words,
                    mean_logprob=math.fsum(logprobs) / max(1, len(logprobs)),
                )
            )

        for token in choice.token_ids:
            if token >= special_tokens.first_timestamp and self._timed:
                time = min(seconds, (token - special_tokens.first_timestamp) * TIMESTAMP_SECONDS)
                if not (is_open := not words):
                    close(time)
                opened, words = time, []
            elif token < special_tokens.end:
                words.append(token)
        if words:
            close(seconds)
        return segments, opened if is_open and not words else 0.0
