"""What every engine is asked to do, and how that is timed. vLLM's environment imports this too."""

import contextlib
import json
import statistics
import time
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

FIGURES = ("tower", "prefill", "one", "sixteen")
STREAMS = 16
STREAM_PROMPT_TOKENS = 16  # Longer prompts for 16 streams would take most of the benchmark's time.
ANSWER_TOKENS = 256  # No stream gets this far: each is cancelled once it has been timed.
QUERY_TOKENS = 16
PASSAGE_TOKENS = 128
PICTURE_SIZE = (640, 480)
SEARCH_PICTURE_SIZE = (224, 224)
SOUND_SECONDS = 30
SAMPLING_RATE = 16_000
# Whisper's tokens for: start, English, transcribe, no timestamps.
TRANSCRIPTION_PROMPT = [50258, 50259, 50359, 50363]
TILE_ROWS = 1601  # Each of Mllama's streams attends to the embedding of one tile.
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("a", "b", "c", "d", "e", "f", "g", "h")},
    "required": ["a", "b", "c", "d", "e", "f", "g", "h"],
    "additionalProperties": False,
}
# After its warm-up, work is repeated for this long, or until it has run so many times.
REPEAT_SECONDS = 1.0
MOST_REPEATS = 24


@dataclass(frozen=True)
class Job:
    """One row of the table, as an engine gets it."""

    task: str = "generate"  # Or "transcribe", "embed", "rerank" or "pictures".
    figures: tuple = FIGURES[1:]
    prompt_tokens: int = 256
    repeats_prefill: bool = True  # If not, the prompt is so long that it is its own warm-up.
    medium: str = ""  # What the tower is given: "image" or "audio".
    has_adapter: bool = False
    has_grammar: bool = False
    model_impl: str = "auto"
    # The command fills in the rest.
    folder: str = ""
    marker: str = ""  # What stands for the medium in a prompt.
    threads: int = 1
    precision: str = "float32"  # Triptych's. The peers always compute in float32.
    compiled: bool = False
    profile: bool = False

    @property
    def config(self):
        return json.loads(Path(self.folder, "config.json").read_text())

    @property
    def adapter_folder(self):
        return str(Path(self.folder, "adapter"))

    @property
    def context_length(self):
        return self.prompt_tokens + ANSWER_TOKENS

    @property
    def generates(self):
        return self.task in ("generate", "transcribe")


class Inputs:
    """Every engine gets the same inputs, and none gets an input twice, so no cache has it."""

    def __init__(self, job):
        config = job.config
        self._job = job
        self._vocabulary = config.get("text_config", config).get("vocab_size")
        self._random = np.random.default_rng(0)

    def tokens(self, count, length):
        """The ids are from the upper half of the vocabulary, where no placeholder is."""
        size = self._vocabulary
        return self._random.integers(size // 2, size, (count, length)).tolist()

    def picture(self, size):
        return Image.fromarray(self._random.integers(0, 256, (*size[::-1], 3), np.uint8))

    def sound(self):
        return self._random.integers(-3000, 3000, SOUND_SECONDS * SAMPLING_RATE, np.int16)

    def medium(self):
        return self.picture(PICTURE_SIZE) if self._job.medium == "image" else self.sound()

    def prompts(self, count, length):
        """Returns the arguments of Engine.generate."""
        if self._job.task == "transcribe":
            return [TRANSCRIPTION_PROMPT] * count, [self.sound() for _ in range(count)]
        return self.tokens(count, length), []

    def to_encode(self, count):
        if self._job.task == "pictures":
            return [self.picture(SEARCH_PICTURE_SIZE) for _ in range(count)]
        is_query = count == 1 and self._job.task == "embed"
        return self.tokens(count, QUERY_TOKENS if is_query else PASSAGE_TOKENS)


class UnsupportedError(Exception):
    """An engine does not take this job."""


class Engine:
    """Triptych or a peer, with a job's model loaded."""

    label: str  # Its name and version, for the table's caption.

    def generate(self, prompts, sounds):
        """A generator that decodes greedily. It yields once every prompt has its first token, and
        then after each step. Closing it cancels the streams."""
        raise NotImplementedError

    def tower(self, medium):
        """Preprocesses a picture or a sound. Returns a function that runs tower and projector."""
        raise NotImplementedError

    def encode(self, inputs):
        """Computes a vector or a score for each list of token ids, or for each picture."""
        raise NotImplementedError

    def warm_up(self, figure, work):
        work()

    def after_timing(self, figure, work):
        """Lets an engine run the same work once more, to profile it."""

    def details(self):
        """Returns further fields for the result."""
        return {}


def _seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _time(engine, figure, work, summary=min, repeats=True):
    warm_up = _seconds(partial(engine.warm_up, figure, work))
    times = []
    while repeats and sum(times) < REPEAT_SECONDS and len(times) < MOST_REPEATS:
        times.append(_seconds(work))
    engine.after_timing(figure, work)
    return summary(times or [warm_up])


def _time_generation(engine, job, inputs):
    with contextlib.ExitStack() as running:
        steps = None

        def prefill(count, length):
            nonlocal steps
            running.close()
            steps = engine.generate(*inputs.prompts(count, length))
            running.callback(steps.close)
            next(steps)

        def time_steps(figure):
            return _time(engine, figure, steps.__next__, statistics.median)

        prefill(1, STREAM_PROMPT_TOKENS)
        if "prefill" in job.figures:
            work = partial(prefill, 1, job.prompt_tokens)
            yield "prefill", _time(engine, "prefill", work, repeats=job.repeats_prefill)
        yield "one", time_steps("one")
        if "sixteen" in job.figures:
            prefill(STREAMS, STREAM_PROMPT_TOKENS)
            yield "sixteen", time_steps("sixteen")


def _time_figures(engine, job):
    inputs = Inputs(job)
    if not job.generates:
        for figure, count in (("one", 1), ("sixteen", STREAMS)):
            yield figure, _time(engine, figure, lambda n=count: engine.encode(inputs.to_encode(n)))
    elif "one" in job.figures:
        yield from _time_generation(engine, job, inputs)
    if "tower" in job.figures:
        yield "tower", _time(engine, "tower", engine.tower(inputs.medium()))


def measure(engine_class, job):
    """Returns the seconds for each of a job's figures, and the error that stopped it, if any."""
    result = {"seconds": {}}
    started = time.monotonic()
    try:
        engine = engine_class(job)
        result["label"] = engine.label
        result["loading_seconds"] = time.monotonic() - started
        result |= engine.details()
        for figure, seconds in _time_figures(engine, job):
            result["seconds"][figure] = seconds
    except Exception as error:
        traceback.print_exc()
        result["error"] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return result
