"""Transcribes an audio file: cuts it into windows, generates each one's text, and times it."""

import asyncio
import contextlib
import itertools
import math
import re
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, replace

from triptych.protos.internal import lm_pb2
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import UnitData
from triptych.runners.interface.request import NO_END, MediaItem, Unit
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.models.whisper.family import Whisper
from triptych.runners.models.whisper.tokens import TIMESTAMP_SECONDS
from triptych.services.gateway.media.speech import amplify_if_quiet, is_steady
from triptych.services.gateway.output.processor import OutputProcessor
from triptych.services.gateway.output.repetition import repeats_verbatim
from triptych.services.gateway.output.words import group_words
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.embeddings import hash_unit
from triptych.services.gateway.pipeline.generation import GenerationJob
from triptych.services.gateway.pipeline.recordings import read_recording
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.prompt.builder import Prompt
from triptych.services.gateway.request.errors import bad_media, invalid, too_long
from triptych.services.gateway.request.sampling import read_sampling
from triptych.services.gateway.tasks.handler import TaskHandler
from triptych.services.media.audio import Samples, quietest_cut
from triptych.services.media.errors import MediaError
from triptych.services.runtime.tasks import discard
from triptych.services.tokenizer.tokenizer import Tokenizer

# One request runs this many windows at once: enough to spread over encoders, at a megabyte each.
MAX_RUNNING_WINDOWS = 8
# A prompt is cut to this many characters before it is tokenised, and then to half of the context.
MAX_PROMPT_CHARACTERS = 4096
# A window is resumed at an unfinished segment only if this much audio lies on each side of it.
MIN_RESUME_SECONDS = 0.3
# Whisper's test for a window with no speech: the model says so, and doubts the words that it wrote.
NO_SPEECH_PROBABILITY = 0.6
DOUBTFUL_LOGPROB = -1.0
# The model suspects a long window of noise less, but can only guess its words.
SUSPECT_PROBABILITY = 0.15
GUESSED_LOGPROB = -1.75
# For a short noise, it is nearly sure that nobody speaks, yet has no doubt of a stock "Thank you."
SURE_PROBABILITY = 0.85
STOCK_PHRASE_TOKENS = 4
# Whisper's test for a loop: zlib shrinks the text by more than this factor.
LOOP_COMPRESSION_RATIO = 2.4
# A failed window of this length is split, which unlike sampling keeps speech that really repeats.
MIN_SPLIT_SECONDS = 4.0
# A shorter one is sampled as Whisper does. The last tries drop the prompt, which can cause a loop.
RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
MAX_PROMPTED_TEMPERATURE = 0.5
# There, text that repeats is no loop if somebody could have said that much in the time.
MAX_TOKENS_PER_SECOND = 8


@dataclass
class Window:
    """A window's sound, over which the model may make several passes."""

    unit: UnitData
    seconds: float
    passes: int = 0


@dataclass(frozen=True)
class Reading:
    """One try at a window's text."""

    tokens: Sequence[int]
    figures: api.Segment  # The fields that all of the window's segments share.
    has_speech: bool
    is_cut: bool  # It reached the token limit.
    loops: bool

    @property
    def has_failed(self) -> bool:
        return self.has_speech and (self.is_cut or self.loops)


def _is_invented(logprobs: Sequence[float], no_speech: float) -> bool:
    """Judges a window by its words' logprobs alone: even clear speech has doubtful timestamps."""
    mean = math.fsum(logprobs) / max(1, len(logprobs))
    return (
        (no_speech > NO_SPEECH_PROBABILITY and mean < DOUBTFUL_LOGPROB)
        or (no_speech > SUSPECT_PROBABILITY and mean < GUESSED_LOGPROB)
        or (no_speech > SURE_PROBABILITY and len(logprobs) <= STOCK_PHRASE_TOKENS)
    )


class TranscribeTask(TaskHandler[Whisper]):
    def open(self) -> None:
        self.info.modalities[:] = ["audio"]
        self.tokenizer = Tokenizer(self.family.checkpoint)
        # Timestamps are not flagged as special, yet a user's prompt must not write them either.
        self.tokenizer.reserve(
            [name for name in self.tokenizer.added_tokens if name.startswith("<|")]
        )

    async def begin(self, request: api.TranscribeRequest, ctx: RequestContext) -> "Transcriber":
        """Validates a request's options. The caller then gives the transcriber its audio."""
        return Transcriber(self, request, ctx)

    async def begin_realtime(
        self, request: api.TranscribeRequest, ctx: RequestContext
    ) -> "Transcriber":
        ctx.result.is_paced_by_client = True
        return await self.begin(request, ctx)

    async def transcribe(
        self, request: api.TranscribeRequest, ctx: RequestContext
    ) -> api.Transcript:
        return await Transcriber(self, request, ctx).whole(request.audio)


class Transcriber:
    """Transcribes one request. If that names no language, the first window with speech decides."""

    def __init__(
        self, task: TranscribeTask, request: api.TranscribeRequest, ctx: RequestContext
    ) -> None:
        self._task = task
        self._request = request
        self._ctx = ctx
        self.audio = task.family.audio
        self._special = task.family.special_tokens
        self._timestamps = request.timestamps or request.word_timestamps
        self.language = self._read_language()
        self._language_lock = asyncio.Lock()
        sampling = api.Sampling(
            temperature=request.temperature,
            seed=request.seed if request.HasField("seed") else None,
            logprobs=True,
            prompt_logprobs=0,
        )
        params = read_sampling(sampling, task.info).sampling_params
        self._sampling_params = replace(params, scored_token_id=self._special.no_speech)
        previous = task.tokenizer.escape(request.prompt[-MAX_PROMPT_CHARACTERS:].strip())
        self._previous_tokens = task.tokenizer.encode(f" {previous}") if previous else []
        self.seconds = 0.0

    def with_options(self, request: api.TranscribeRequest) -> "Transcriber":
        """Returns a new transcriber for the same call. Raises RequestError."""
        return Transcriber(self._task, request, self._ctx)

    def _read_language(self) -> str:
        """Returns the request's language, or "" if it is to be detected."""
        asked = self._request.language
        known = self._special.languages
        language = re.split("[-_]", asked.strip().lower())[0]  # As in "en-US".
        if language and language not in (known or ["en"]):
            names = " ".join(sorted(known) or ["en"])
            raise invalid("language", f"must be one of {names}, not {asked[:40]!r}")
        if self._request.translate and not known:
            name = self._task.info.name
            raise invalid("model", f"{name} knows only English, and cannot translate")
        return language if known else "en"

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
        running: deque[asyncio.Task[list[api.Segment]]] = deque()
        windows = read_recording(
            file,
            rate=self.audio.rate,
            window_samples=self.audio.samples,
            limits=self._task.settings.limits,
            pipeline=self._task.pipeline,
            ctx=self._ctx,
        )
        try:
            async for window in windows:
                running.append(asyncio.create_task(self.transcribe_window(window, self.seconds)))
                self.seconds += len(window) / self.audio.rate
                if len(running) == MAX_RUNNING_WINDOWS or running[0].done():
                    for segment in await running.popleft():
                        yield segment
            while running:
                for segment in await running.popleft():
                    yield segment
        except MediaError as error:
            raise bad_media("file", error) from None
        finally:
            for task in running:
                discard(task)
            await windows.aclose()

    async def transcribe_window(self, samples: Samples, start: float) -> list[api.Segment]:
        """Transcribes up to one window of audio, which begins `start` seconds into the request.

        If the model loops or reaches the token limit, the window is split in two, or else tried
        again at higher temperatures.
        """
        rate = self.audio.rate
        if is_steady(samples, rate):
            return []
        seconds = len(samples) / rate
        pcm = amplify_if_quiet(samples).astype("<i2").tobytes()
        window = Window(UnitData(pcm, (len(samples), 2)), seconds)
        async with self._language_lock:
            language = self.language or await self._detect_language(window)
        reading = await self._read(window, language, self._sampling_params, self._previous_tokens)
        if reading.has_failed and seconds >= MIN_SPLIT_SECONDS:
            cut = quietest_cut(samples[: len(samples) * 2 // 3], rate)  # It is past the middle.
            first = await self.transcribe_window(samples[:cut], start)
            return first + await self.transcribe_window(samples[cut:], start + cut / rate)
        if reading.has_failed:
            reading = await self._read_again(window, language, reading, start)
        if not reading.has_speech:
            return []
        self.language = self.language or language
        segments, resume = self._split_segments(reading, start, seconds)
        if self._request.word_timestamps:
            await self._time_words(window, segments, start)
        if MIN_RESUME_SECONDS <= resume <= seconds - MIN_RESUME_SECONDS:
            rest = samples[round(resume * rate) :]
            segments += await self.transcribe_window(rest, start + resume)
        return segments

    async def _detect_language(self, window: Window) -> str:
        """Returns a window's language, and keeps it for the request if the window has speech."""
        params = replace(self._sampling_params, temperature=0)
        choice, prefill = await self._generate(window, [self._special.start], params, 1)
        language = next(
            str(n) for n, id_ in self._special.languages.items() if [id_] == choice.token_ids
        )
        if math.exp(prefill.prompt_logprobs[0].logprob) <= NO_SPEECH_PROBABILITY:
            self.language = language
        return language

    async def _read(
        self, window: Window, language: str, params: SamplingParams, previous: list[int]
    ) -> Reading:
        """Generates a window's text, as it would follow the `previous` tokens."""
        context_length = await self._task.pipeline.peers.wait_for_context_length()
        skipped = max(0, len(previous) - context_length // 2 + 1)
        prompt = self._special.prompt(
            language, self._request.translate, self._timestamps, previous[skipped:]
        )
        choice, prefill = await self._generate(window, prompt, params, context_length - len(prompt))
        logprobs = [token.chosen.logprob for token in choice.logprobs]
        text = self._text(choice.token_ids).strip().encode()
        at_start = prefill.prompt_logprobs[prompt.index(self._special.start)]
        figures = api.Segment(
            mean_logprob=math.fsum(logprobs) / len(logprobs),
            no_speech_probability=math.exp(at_start.logprob),
            compression_ratio=len(text) / len(zlib.compress(text)),
            temperature=params.temperature,
        )
        of_words = [
            t.chosen.logprob for t in choice.logprobs if t.chosen.token_id < self._special.end
        ]
        is_too_fast = len(of_words) > MAX_TOKENS_PER_SECOND * window.seconds
        loops = figures.compression_ratio > LOOP_COMPRESSION_RATIO and (
            is_too_fast or (window.seconds >= MIN_SPLIT_SECONDS and repeats_verbatim(text.decode()))
        )
        return Reading(
            tokens=choice.token_ids,
            figures=figures,
            has_speech=not _is_invented(of_words, figures.no_speech_probability),
            is_cut=choice.finish_reason == api.FINISH_REASON_LENGTH,
            loops=loops,
        )

    async def _read_again(
        self, window: Window, language: str, failed: Reading, start: float
    ) -> Reading:
        """Returns the first reading that does not fail. If all do, the one that repeats least."""
        readings = [failed]
        for temperature in RETRY_TEMPERATURES:
            # Retries are seeded, so that a file always gives one text.
            params = replace(
                self._sampling_params, temperature=temperature, seed=self._request.seed, seeded=True
            )
            previous = self._previous_tokens if temperature <= MAX_PROMPTED_TEMPERATURE else []
            readings.append(await self._read(window, language, params, previous))
            if not readings[-1].has_failed:
                return readings[-1]
        complete = [reading for reading in readings if not reading.is_cut]
        if not complete:
            limit = await self._task.pipeline.peers.wait_for_context_length()
            raise too_long(f"the tokens of the speech at {start:.1f} s", limit, "file")
        return min(complete, key=lambda reading: reading.figures.compression_ratio)

    async def _time_words(self, window: Window, segments: list[api.Segment], start: float) -> None:
        """Has the model read the window's text again, and say where it attends at each token."""
        tokens = [token for segment in segments for token in segment.token_ids]
        opening = self._special.prompt(self.language, self._request.translate, False, [])
        room = await self._task.pipeline.peers.wait_for_context_length() - len(opening) - 2
        rows = max(1, round(window.seconds / TIMESTAMP_SECONDS))
        prompt = [*opening, *tokens[:room], self._special.end]
        _, prefill = await self._generate(window, prompt, SamplingParams(aligned_rows=rows), 0)
        token_rows = prefill.token_rows[len(opening) :]
        token_rows += token_rows[-1:] * len(tokens[room:])
        spans = itertools.pairwise(start + row * TIMESTAMP_SECONDS for row in token_rows)
        for segment in segments:
            timed = ((self._task.tokenizer.text_bytes(t), *next(spans)) for t in segment.token_ids)
            segment.words.extend(
                group_words(timed, "en" if self._request.translate else self.language)
            )

    async def _generate(
        self, window: Window, prompt: list[int], params: SamplingParams, max_tokens: int
    ) -> tuple[api.Choice, lm_pb2.Tokens]:
        """Returns the answer, and the message with the prompt's outputs."""
        hashes, makers = hash_unit(window.unit, self.audio.rows, self._ctx.mm_hasher)
        window.passes += 1
        item = MediaItem((Unit(hashes[0], 0, NO_END, self.audio.rows),))
        prefill = lm_pb2.Tokens()
        job = GenerationJob(
            prompt=Prompt(prompt, (item,)),
            files=[(hashes, makers)],
            sampling_params=replace(params, answer_start=len(prompt)),
            on_prefill=prefill.CopyFrom,
            first_pass=window.passes == 1,
        )
        logprobs = params.top_logprobs is not None
        output = OutputProcessor(
            self._task.tokenizer, max_tokens, [self._special.end], (), logprobs
        )
        stream = ResponseStream(self._task.pipeline, self._ctx, [job], [output])
        with contextlib.closing(stream):
            return (await stream.whole()).choices[0], prefill

    def _text(self, tokens: Iterable[int]) -> str:
        words = (token for token in tokens if token < self._special.end)
        return b"".join(map(self._task.tokenizer.text_bytes, words)).decode(errors="replace")

    def _split_segments(
        self, reading: Reading, start: float, seconds: float
    ) -> tuple[list[api.Segment], float]:
        """Splits a window's tokens into segments at their timestamps.

        If the model opened a segment and left it empty, also returns the time to resume from.
        """
        segments: list[api.Segment] = []
        words: list[int] = []
        opened = 0.0
        is_open = False

        def close(end: float) -> None:
            segment = api.Segment(
                text=self._text(words),
                token_ids=words,
                start_seconds=start + opened,
                end_seconds=start + end,
            )
            segment.MergeFrom(reading.figures)
            segments.append(segment)

        for token in reading.tokens:
            if token >= self._special.first_timestamp and self._timestamps:
                time = min(seconds, (token - self._special.first_timestamp) * TIMESTAMP_SECONDS)
                is_open = not words
                if words:
                    close(time)
                opened = time
                words = []
            elif token < self._special.end:
                words.append(token)
        if words:
            close(seconds)
        return segments, opened if is_open and not words else 0.0
