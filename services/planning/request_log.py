"""Reads traffic from a gateway's log, as text or JSON, among whatever else a collector has kept."""

import json
import random
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from triptych.runners.interface.errors import SetupError
from triptych.services.config.declaration import Seconds
from triptych.services.planning.profile import SampleFile
from triptych.services.planning.traffic import RequestShape, Traffic

MESSAGE = "Request ended."
TEXT_LINE = re.compile(
    r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d) INFO (?:\S+: )?Request ended\.(?P<fields>.*)"
)
TEXT_FIELD = re.compile(r"([\w.-]+)=([\w.-]*)")  # A quoted value, which no plan needs, is empty.
DAY_SECONDS = 86_400
MOST_SHAPES = 2000  # More than a simulation would use.


class _Entry(BaseModel):
    time: datetime
    seconds: Seconds
    outcome: str
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt
    cached_tokens: NonNegativeInt
    media_units: NonNegativeInt
    encoded_units: NonNegativeInt
    # Release 0.1.0 did not log these four.
    media_rows: NonNegativeInt = 0
    host_cached_tokens: NonNegativeInt = 0
    peer_cached_tokens: NonNegativeInt = 0
    folder_cached_tokens: NonNegativeInt = 0
    model: str = ""  # The key under `models`, if it has one.


def read_request_log(path: Path, model: str | None, file: SampleFile | None) -> Traffic:
    """The mean rate of a log's requests, and the shapes of those that were answered.

    `model` is a key under `models`, for a log of several. `file` prices the gateway's work.
    """
    entries = _read_entries(path)
    keys = sorted({entry.model for entry in entries if entry.outcome == "ok"})
    if (model is None and len(keys) > 1) or (model is not None and keys and model not in keys):
        listed = ", ".join(map(repr, keys))
        raise SetupError(f"{path} has the requests of {listed}; choose one with --log-model")
    model = "".join(keys) if model is None else model
    # Bad requests cost the pools nothing. Those that found them full or slow are traffic too.
    counted = ("ok", "cancelled", "overloaded", "unavailable", "timeout")
    entries = [entry for entry in entries if entry.model == model and entry.outcome in counted]
    shapes = [_shape(e, file) for e in entries if e.outcome == "ok" and e.completion_tokens]
    if not shapes:
        raise SetupError(f"{path} has no line {MESSAGE!r} of a gateway for an answered request")
    if len(shapes) > MOST_SHAPES:
        shapes = random.Random(0).sample(shapes, MOST_SHAPES)
    arrivals = [entry.time.timestamp() - entry.seconds for entry in entries]
    return Traffic((len(arrivals) - 1) / max(1.0, max(arrivals) - min(arrivals)), shapes)


def _read_entries(path: Path) -> list[_Entry]:
    entries: list[_Entry] = []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                if number == 1 and "\0" in line:
                    raise SetupError(f"{path} is not UTF-8 text; unpack it, or save it as that")
                line = " ".join(line.split())  # Of any kind of space.
                if MESSAGE not in line:
                    continue
                try:
                    before = entries[-1].time.timestamp() if entries else DAY_SECONDS
                    entries.append(_Entry.model_validate(_fields(line, before)))
                except ValidationError as error:
                    first = error.errors()[0]
                    raise SetupError(
                        f"{path}:{number}: {first['loc'][0]}: {first['msg']}"
                    ) from None
                except ValueError as error:
                    raise SetupError(f"{path}:{number}: the line is damaged: {error}") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    return entries


def _fields(line: str, before: float) -> Any:
    """`before` is the time of the last line. Anything may stand ahead of the gateway's own text."""
    match = TEXT_LINE.search(line)
    if match:
        # A text line has no date, so it gets the one that puts it nearest to the last line.
        clock = 3600 * int(match["hour"]) + 60 * int(match["minute"]) + int(match["second"])
        time = clock + DAY_SECONDS * round((before - clock) / DAY_SECONDS)
        return dict(TEXT_FIELD.findall(match["fields"])) | {"time": time}
    start = max(0, line.find("{"))
    fields, _ = json.JSONDecoder().raw_decode(line, start)
    if not isinstance(fields, dict):
        raise ValueError("it is neither of a gateway's two formats")
    return fields


def _shape(entry: _Entry, file: SampleFile | None) -> RequestShape:
    prompt = max(1, entry.prompt_tokens)
    cached = min(entry.cached_tokens, prompt - 1)
    host = min(entry.host_cached_tokens, cached)
    peer = min(entry.peer_cached_tokens, cached - host)
    folder = min(entry.folder_cached_tokens, cached - host - peer)
    return RequestShape(
        prompt_tokens=prompt,
        answer_tokens=entry.completion_tokens,
        cached_tokens=cached,
        new_units=entry.encoded_units,
        unit_rows=round(entry.media_rows / max(1, entry.media_units)),
        prepare_seconds=entry.encoded_units / file.units * file.prepare_seconds if file else 0.0,
        history_tokens=host + peer + folder,
        host_tokens=host,
        peer_tokens=peer,
        folder_tokens=folder,
    )
