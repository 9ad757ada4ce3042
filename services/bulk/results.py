"""The folder that a job writes: a result for each file, the index, and the journal."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Any

from blake3 import blake3

from triptych.runners.interface.errors import SetupError
from triptych.services.bulk import doctags
from triptych.services.bulk.asking import Answer, Status
from triptych.services.bulk.journal import Journal
from triptych.services.bulk.walk import readable

VERSION = 1  # Of the index's lines, and of results in JSON.
INDEX = "index.jsonl"
STATE = ".triptych"
MAX_NAME_BYTES = 255

Answers = Iterable[tuple[int, Answer]]  # With their page numbers, in order.


class Format(StrEnum):
    MARKDOWN = "markdown"
    JSON = "json"


class Results:
    """Each file appears whole or not at all, and is as private as what it was made from."""

    def __init__(self, folder: Path, out: Path) -> None:
        """Raises SetupError if `out` holds anything but a job's results, or another job has it."""
        self.folder = folder
        self.out = out
        state = out / STATE
        if out.exists() and not state.exists():
            if out.samefile(folder):
                raise SetupError("the results need a folder of their own")
            if any(not path.name.startswith(".") for path in out.iterdir()):
                raise SetupError(f"{out} has other files in it; name a new or empty folder")
        out.mkdir(_mode_like(folder), parents=True, exist_ok=True)
        state.mkdir(0o700, exist_ok=True)
        self._partial = state / "partial"
        self.journal = Journal(state / "journal.sqlite")

    def close(self) -> None:
        self.journal.close()

    def write(self, name: Path, form: Format, pieces: Iterable[str]) -> None:
        for parent in reversed(name.parents[:-1]):
            (self.out / parent).mkdir(_mode_like(self.folder / parent), exist_ok=True)
        self._replace(self.out / result_name(name, form), self.folder / name, pieces)

    def has(self, name: Path, form: Format) -> bool:
        return (self.out / result_name(name, form)).is_file()

    def remove(self, name: Path, form: Format) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (self.out / result_name(name, form)).unlink()

    def write_index(self) -> None:
        self._replace(self.out / INDEX, self.folder, self.journal.index_lines())

    def _replace(self, target: Path, source: Path, pieces: Iterable[str]) -> None:
        self._partial.unlink(missing_ok=True)
        self._partial.touch(_mode_like(source) & 0o666)
        with self._partial.open("w", encoding="utf-8", newline="") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        self._partial.replace(target)


def _mode_like(source: Path) -> int:
    try:
        return source.stat().st_mode & 0o777 | 0o700
    except OSError:  # It has gone since it was read.
        return 0o700


def result_name(name: Path, form: Format) -> Path:
    """Keeps the file's own extension, so that a.pdf and a.png have a result each."""
    suffix = b".md" if form is Format.MARKDOWN else b".json"
    stem = os.fsencode(name.name)
    if len(stem + suffix) > MAX_NAME_BYTES:
        start = stem[:200].decode(errors="ignore")
        stem = f"{start}-{blake3(stem).hexdigest(8)}".encode()
    return name.with_name(os.fsdecode(stem + suffix))


def unread_row(name: Path, status: Status, reason: str) -> dict[str, Any]:
    """Returns the index's line for a file that has no pages. Every line has these keys."""
    return {
        "version": VERSION,
        "file": readable(name),
        "status": status.value,
        "result": None,
        "pages": 0,
        "cut_off": [],
        "looped": [],
        "failed": [],
        "retried": [],
        "reason": reason or None,
    }


def result_row(name: Path, form: Format, answers: Answers) -> dict[str, Any]:
    """Returns the index's line for a file whose pages have all ended."""
    pages: dict[Status, list[int]] = {status: [] for status in Status}
    retried = []
    error = ""
    for number, answer in answers:
        pages[answer.status].append(number)
        if answer.attempts > 1:
            retried.append(number)
        error = error or answer.error
    count = sum(map(len, pages.values()))
    worst = [status for status in Status if pages[status]][-1]
    has_text = len(pages[Status.FAILED]) < count
    return unread_row(name, worst, error) | {
        "result": readable(result_name(name, form)) if has_text else None,
        "pages": count,
        "cut_off": pages[Status.CUT_OFF],
        "looped": pages[Status.LOOPED],
        "failed": pages[Status.FAILED],
        "retried": retried,
    }


def markdown_pieces(answers: Answers, from_doctags: bool) -> Iterator[str]:
    for number, answer in answers:
        if number > 1:
            yield "\n"
        note = "" if answer.status is Status.ANSWERED else f": {answer.status.replace('_', ' ')}"
        yield f"<!-- page {number}{note} -->\n"
        text = doctags.to_markdown(answer.text) if from_doctags else answer.text
        if text.strip():
            yield f"\n{text.strip()}\n"


def json_pieces(name: Path, answers: Answers, has_schema: bool) -> Iterator[str]:
    """Yields one object, with a line for each page."""
    yield f'{{"version": {VERSION}, "file": {json.dumps(readable(name))}, "pages": ['
    for number, answer in answers:
        page = {"page": number} | asdict(answer)
        for key in ("error", "segments", "embedding"):
            if not page[key]:
                del page[key]
        written = json.dumps(page, ensure_ascii=False)
        if has_schema and answer.status is Status.ANSWERED:
            # The grammar has made the text JSON. It is not parsed, which would round its numbers.
            written = f'{written[:-1]}, "data": {answer.text.strip()}}}'
        yield f"{',' if number > 1 else ''}\n{written}"
    yield "\n]}\n"
