"""Asks a cluster about one page as background work, and tries again if the answer loops."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import Any, TypeVar

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import Modality
from triptych.services.bulk.pages import Page
from triptych.services.client import errors, requests
from triptych.services.client.clients import Client
from triptych.services.client.options import EmbedOptions, Options, SpeechOptions

# A loop is 8 copies of a pattern. A short pattern counts in runs of 64 tokens, so it must fill
# 512, which a line of dots or a table's empty rows seldom do.
LOOP = {"min_pattern_size": 64, "max_pattern_size": 1024, "min_count": 8}
TEMPERATURE_RISES = (0.4, 0.8)  # For the attempts that follow a loop.
MAX_TEMPERATURE = 2.0
OUTAGE_SECONDS = 60  # How long a page waits for a cluster that has gone.

PARTS: dict[Modality, Callable[[bytes], api.Part]] = {
    Modality.IMAGE: requests.image,
    Modality.VIDEO: requests.video,
    Modality.AUDIO: requests.audio,
}

T = TypeVar("T")


class Status(StrEnum):
    """How a page or a file ended, from the best to the worst. Only a file is skipped."""

    SKIPPED = "skipped"
    ANSWERED = "answered"
    CUT_OFF = "cut_off"
    LOOPED = "looped"
    FAILED = "failed"


_STATUSES = {api.FINISH_REASON_LENGTH: Status.CUT_OFF, api.FINISH_REASON_REPETITION: Status.LOOPED}


@dataclass(frozen=True)
class Question:
    """What is asked about every page."""

    prompt: str = ""
    model: str = ""
    schema: Mapping[str, object] | None = None
    max_tokens: int | None = None  # None is all that the context has room for.
    temperature: float = 0.0
    dpi: int | None = None
    keep_special_tokens: bool = False  # DocTags are special tokens.
    transcribe: bool = False  # The prompt is then text that the speech is taken to follow.
    embed: bool = False  # Each page gets a vector, and no text.


@dataclass(frozen=True)
class Answer:
    status: Status
    text: str = ""
    error: str = ""
    attempts: int = 1  # More than one means that the first looped.
    temperature: float = 0.0  # That of the attempt whose text this is.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    segments: list[dict[str, Any]] = field(default_factory=list)  # A transcript's, with times.
    embedding: list[Any] = field(default_factory=list)  # A vector, or one for each token.


class Asker:
    """Asks one question about any number of pages. It is safe to share between threads."""

    def __init__(self, client: Client, question: Question) -> None:
        self._client = client
        self._question = question
        self._stopped = threading.Event()

    def ask(self, page: Page) -> Answer:
        """A fault of the page's own gives a failed answer. One that every page would meet, such as
        a bad schema or a cluster that stays away, raises TriptychError."""
        if page.error:
            return Answer(Status.FAILED, error=page.error)
        try:
            if self._question.transcribe:
                return patiently(partial(self._transcribe, page), self._stopped)
            if self._question.embed:
                return patiently(partial(self._embed, page), self._stopped)
            return self._generate_past_loops(page)
        except errors.TriptychError as error:
            if not is_about_page(error):
                raise
            return Answer(Status.FAILED, error=str(error).removeprefix(f"{error.field}: "))

    def stop(self) -> None:
        """Ends the waits between tries. Closing the client ends the calls themselves."""
        self._stopped.set()

    def _generate_past_loops(self, page: Page) -> Answer:
        first = self._generate(page, self._question.temperature)
        if first.status is not Status.LOOPED:
            return first
        for attempts, rise in enumerate(TEMPERATURE_RISES, 2):
            temperature = min(MAX_TEMPERATURE, first.temperature + rise)
            answer = self._generate(page, temperature)
            if answer.status is Status.ANSWERED:
                return replace(answer, attempts=attempts)
        return replace(first, attempts=1 + len(TEMPERATURE_RISES))

    def _generate(self, page: Page, temperature: float) -> Answer:
        question = self._question
        options = Options(
            model=question.model,
            background=True,
            temperature=temperature,
            seed=0,  # So that a job gives the same results each time.
            repetition_detection=LOOP,
            skip_special_tokens=not question.keep_special_tokens,
        )
        if question.schema is not None:
            options["json_schema"] = question.schema
        if question.max_tokens:
            options["max_tokens"] = question.max_tokens
            options["fit_max_tokens"] = True
        if question.dpi and page.kind is Modality.IMAGE:
            options["media_options"] = {"dpi": question.dpi}
        turn = requests.message("user", PARTS[page.kind](page.data), question.prompt)
        response = patiently(partial(self._client.generate, [turn], **options), self._stopped)
        [choice] = response.choices
        return Answer(
            _STATUSES.get(choice.finish_reason, Status.ANSWERED),
            choice.text,
            temperature=temperature,
            prompt_tokens=response.usage.prompt_tokens,
            completion_tokens=response.usage.completion_tokens,
        )

    def _embed(self, page: Page) -> Answer:
        question = self._question
        options = EmbedOptions(model=question.model, background=True)
        if question.dpi and page.kind is Modality.IMAGE:
            options["media_options"] = {"dpi": question.dpi}
        [embedding] = self._client.embed_pages(PARTS[page.kind](page.data), **options)
        return Answer(Status.ANSWERED, embedding=embedding.values.tolist())

    def _transcribe(self, page: Page) -> Answer:
        """The server itself retries a window of speech that loops."""
        question = self._question
        options = SpeechOptions(
            model=question.model,
            background=True,
            prompt=question.prompt,
            temperature=question.temperature,
            seed=0,
            timestamps=True,
        )
        transcript = self._client.transcribe(page.data, **options)
        return Answer(
            Status.ANSWERED,
            transcript.text,
            temperature=question.temperature,
            prompt_tokens=transcript.usage.prompt_tokens,
            completion_tokens=transcript.usage.completion_tokens,
            segments=[
                {"start": segment.start_seconds, "end": segment.end_seconds, "text": segment.text}
                for segment in transcript.segments
            ],
        )


def patiently(call: Callable[[], T], stopped: threading.Event) -> T:
    """Waits for a full cluster for as long as it takes, and for a lost one a while."""
    deadline = math.inf
    while True:
        try:
            return call()
        except errors.OverloadedError as error:
            deadline = math.inf
            if stopped.wait(error.retry_after):
                raise
        except errors.UnavailableError:
            deadline = min(deadline, time.monotonic() + OUTAGE_SECONDS)
            if time.monotonic() > deadline or stopped.wait(1):
                raise


def is_about_page(error: errors.TriptychError) -> bool:
    """Whether the error is this page's own, and not one that every page would meet."""
    if error.code == "invalid_request":
        return error.field.startswith(("messages", "audio", "input"))
    if isinstance(error, errors.InvalidRequestError):
        return error.code != "model_not_found"
    return error.code in ("internal", "timeout")
