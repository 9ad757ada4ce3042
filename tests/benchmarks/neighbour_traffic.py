"""The heavy and the light requests of the neighbours benchmark. No cache has seen any of them."""

import io
import itertools
import json
import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import av

from benchmarks import media_inputs as inputs
from support import tiny
from support.documents import pdf

KEYS = {"first": secrets.token_hex(16), "second": secrets.token_hex(16)}
CONTEXT = 32768
SMALL_PAGES = {"mm_processor_kwargs": {"max_pixels": 128 * 28 * 28}}
DRAWING_LINES = 20_000
VIDEO_SECONDS = 300
MEASURED_STEPS = 16

_numbers = itertools.count()


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    key: str = KEYS["first"]


@dataclass(frozen=True)
class Row:
    """Heavy traffic, and the light request that is timed beside it.

    The piece of work in hand takes as long as `piece` does alone, less `overhead`, over `pieces`.
    """

    name: str
    heavy: Callable[[], list[Request]]
    light: Callable[[], Request]
    piece_name: str
    piece: Callable[[], list[Request]]
    overhead: Callable[[], list[Request]] = list
    pieces: int = 1
    embeds: bool = False  # Whether the row needs the embedding model.
    to_the_end: bool = False  # Whether light requests are timed until the heavy traffic ends.


def chat(*parts, key="first", **options):
    return Request("/v1/chat/completions", inputs.body(*parts, **options), KEYS[key])


def picture(side=224, **options):
    file = tiny.to_bytes(tiny.picture(next(_numbers), side, side), "JPEG")
    return chat(inputs.part("image", file, "image/jpeg"), **options)


def many_pictures(count):
    return chat(*inputs.photographs(count, (896, 896)), key="second", cache_salt=inputs.words(9))


def choices(max_tokens, **options):
    return chat(n=128, max_tokens=max_tokens, temperature=1, ignore_eos=True, **options)


def scored_choices(max_tokens):
    return choices(max_tokens, logprobs=True, top_logprobs=20)


def drawings(pages):
    def line():
        start, end = (f"{random.randrange(595)} {random.randrange(842)}" for _ in range(2))
        return f"{start} m {end} l S\n"

    commands = ("".join(line() for _ in range(DRAWING_LINES)) for _ in range(pages))
    file = pdf(*commands, size=(595, 842))
    return chat(inputs.part("image", file, "application/pdf"), **SMALL_PAGES)


def long_video():
    """Repeats two encoded seconds at 720p, since encoding all of it would take minutes."""
    still = av.VideoFrame.from_image(tiny.picture(next(_numbers), 32, 18).resize((1280, 720)))
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        options = {"preset": "ultrafast", "g": "60", "crf": "32"}
        stream = container.add_stream("libx264", 30, options, width=1280, height=720)
        frame = still.reformat(format="yuv420p")
        packets = []
        for number in range(60):
            frame.pts = number
            packets += stream.encode(frame)
        packets += stream.encode()
        for number in range(30 * VIDEO_SECONDS):
            source = packets[number % len(packets)]
            packet = av.Packet(bytes(source))
            packet.stream = stream
            packet.time_base = source.time_base
            packet.is_keyframe = source.is_keyframe
            packet.pts = number
            packet.dts = number
            container.mux(packet)
    return chat(inputs.part("video", file.getvalue(), "video/mp4"), **SMALL_PAGES)


def texts(count, words=80):
    body = {"input": [f"{next(_numbers)} {inputs.words(words)}" for _ in range(count)]}
    return Request("/v1/embeddings", json.dumps(body).encode())


def prompts(count, words):
    body = {"prompt": [inputs.words(words)] * count, "max_tokens": 1}
    return Request("/v1/completions", json.dumps(body).encode())


def overlong_prompts():
    """80 in one request, and 80 in a request each."""
    return [prompts(80, 2 * CONTEXT), *(prompts(1, 2 * CONTEXT) for _ in range(80))]


def with_schema(name, fields):
    properties = {
        f"{name}_{field}": {"type": "string", "pattern": f"^[a-z]{{1,{9 + field}}}-[0-9]+$"}
        for field in range(fields)
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "row", "schema": schema}}
    return chat(response_format=response_format)


def new_schemas(count):
    return [with_schema(f"new{next(_numbers)}", 150) for _ in range(count)]


ROWS = [
    Row(
        name="logprobs",
        heavy=lambda: [scored_choices(350)],
        light=chat,
        piece_name="step",
        piece=lambda: [choices(2 + MEASURED_STEPS)],
        overhead=lambda: [choices(2)],
        pieces=MEASURED_STEPS,
        to_the_end=True,
    ),
    Row(
        name="long-logprobs",
        heavy=lambda: [scored_choices(2500)],
        light=chat,
        piece_name="step",
        piece=lambda: [choices(2 + MEASURED_STEPS)],
        overhead=lambda: [choices(2)],
        pieces=MEASURED_STEPS,
        to_the_end=True,
    ),
    Row(
        name="pdf",
        heavy=lambda: [chat(inputs.document(128), **SMALL_PAGES)],
        light=picture,
        piece_name="page",
        piece=lambda: [chat(inputs.document(1), **SMALL_PAGES)],
    ),
    Row(
        name="drawings",
        heavy=lambda: [drawings(8)],
        light=picture,
        piece_name="page",
        piece=lambda: [drawings(1)],
    ),
    Row(
        name="videos",
        heavy=lambda: [long_video(), long_video()],
        light=picture,
        piece_name="unit",
        piece=lambda: [picture()],
    ),
    Row(
        name="choices",
        heavy=lambda: [choices(2000), choices(2000)],
        light=chat,
        piece_name="step",
        piece=lambda: [choices(2 + MEASURED_STEPS), choices(2 + MEASURED_STEPS)],
        overhead=lambda: [choices(2), choices(2)],
        pieces=MEASURED_STEPS,
    ),
    Row(
        name="pictures",
        heavy=lambda: [many_pictures(16)],
        light=picture,
        piece_name="unit",
        piece=lambda: [many_pictures(1)],
    ),
    Row(
        name="prompts",
        heavy=overlong_prompts,
        light=lambda: prompts(1, 600),
        piece_name="prompt",
        piece=lambda: [prompts(1, 2 * CONTEXT)],
    ),
    Row(
        name="schemas",
        heavy=lambda: new_schemas(200),
        light=lambda: with_schema("known", 2),
        piece_name="schema",
        piece=lambda: new_schemas(1),
    ),
    Row(
        name="texts",
        heavy=lambda: [texts(2048)],
        light=lambda: texts(1, words=5),
        piece_name="unit",
        piece=lambda: [texts(2)],
        embeds=True,
    ),
]
