"""Answers a question about every page in a folder.

One thread walks the folder, cuts files into pages and owns the results. A pool of threads only
waits for the cluster. The job may be stopped at any line, since the journal is always whole.
"""

import contextlib
import errno
import json
import mimetypes
import queue
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from blake3 import blake3

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import Modality
from triptych.services.bulk import results
from triptych.services.bulk.asking import Answer, Asker, Question, Status
from triptych.services.bulk.journal import FileRecord
from triptych.services.bulk.pages import Document, Page, UnknownFormatError
from triptych.services.bulk.results import Format, Results
from triptych.services.bulk.walk import Entry, walk
from triptych.services.client.clients import Client
from triptych.services.media.errors import MediaError

MAX_PENDING_BYTES = 256 << 20  # A quarter of what a gateway buffers by default.
MEDIA_TYPES = ("image/", "video/", "audio/", "application/pdf")
# Files of these types have no format that a server takes, so they are not damaged ones.
OTHER_TYPES = ("image/svg+xml", "image/vnd.microsoft.icon", "audio/mpegurl", "audio/x-mpegurl")
NOUNS = {Modality.IMAGE: "pictures", Modality.VIDEO: "videos", Modality.AUDIO: "sound"}
# A result's own name causes these. Any other error in writing, such as a full disk, ends the job.
NAME_ERRORS = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ)


@dataclass
class Tally:
    """A job's progress. Other threads may read it."""

    files_met: int = 0
    pages_met: int = 0
    pages_asked: int = 0  # Those that have ended in this run.
    pages_earlier: int = 0  # Those that an earlier run had settled.
    # The rest count only files that have ended.
    files: Counter[str] = field(default_factory=Counter)  # By status.
    pages: Counter[str] = field(default_factory=Counter)  # By status, and "retried".


@dataclass
class _OpenFile:
    """A file that has pages with no answer yet."""

    name: Path
    stamp: str
    content: str
    waiting: int


@dataclass(frozen=True)
class _PendingPage:
    file: _OpenFile
    number: int
    size: int


class FolderJob:
    """`report` gets each file's line of the index, as the file ends."""

    def __init__(
        self,
        client: Client,
        model: api.ModelInfo,
        question: Question,
        output: Results,
        form: Format,
        concurrency: int,
        report: Callable[[dict[str, Any]], None],
    ) -> None:
        self.tally = Tally()
        self._asker = Asker(client, question)
        self._question = question
        self._question_digest = _question_digest(question, model)
        self._modalities = model.modalities
        self._output = output
        self._journal = output.journal
        self._form = form
        self._recipe = f"{self._question_digest} {form}"
        self._concurrency = concurrency
        self._report = report
        self._threads = ThreadPoolExecutor(concurrency, "ask")
        self._pending: dict[Future[Answer], _PendingPage] = {}
        self._pending_bytes = 0
        self._ended = queue.SimpleQueue[Future[Answer]]()

    def run(self) -> None:
        """Writes the index however it ends. After an error, close the client to end the calls."""
        try:
            for entry in walk(self._output.folder, self._output.out):
                self.tally.files_met += 1
                self._begin_file(entry)
            while self._pending:
                self._record_next()
            self._journal.forget_other_files()
        finally:
            self._asker.stop()
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._output.write_index()

    def _begin_file(self, entry: Entry) -> None:
        name = entry.name
        if entry.status is None:
            status = Status.FAILED if entry.error else Status.SKIPPED
            return self._end_unread(name, status, entry.error or entry.skipped)
        stamp = f"{entry.status.st_size} {entry.status.st_mtime_ns} {entry.status.st_ctime_ns}"
        earlier = self._current_record(name)
        if earlier and earlier.stamp == stamp:
            return self._keep(name, earlier)
        try:
            if not entry.status.st_size:
                raise UnknownFormatError("the file is empty")
            document = Document(self._output.folder / name)
            kind = self._kind_to_send(document)
            content = document.digest() if kind else ""
        except UnknownFormatError as error:
            status = Status.FAILED if _is_named_as_media(name) else Status.SKIPPED
            return self._end_unread(name, status, str(error))
        except (MediaError, OSError) as error:
            return self._end_unread(name, Status.FAILED, getattr(error, "strerror", str(error)))
        if kind is None:
            cause = f"the model takes no {NOUNS[document.kind]}"
            self._end_unread(name, Status.SKIPPED, cause)
        elif earlier and earlier.content == content:
            self._keep(name, replace(earlier, stamp=stamp))
        else:
            self._ask_pages(_OpenFile(name, stamp, content, document.count), document, kind)

    def _current_record(self, name: Path) -> FileRecord | None:
        """Returns the record of a result that holds if the file has not changed."""
        record = self._journal.find_file(name)
        if not record or record.recipe != self._recipe or record.row["failed"]:
            return None
        return record if self._output.has(name, self._form) else None

    def _kind_to_send(self, document: Document) -> Modality | None:
        if document.kind in self._modalities:
            return document.kind
        if document.has_sound and Modality.AUDIO in self._modalities:
            return Modality.AUDIO
        return None

    def _ask_pages(self, file: _OpenFile, document: Document, kind: Modality) -> None:
        settled = self._journal.settled_pages(file.content, self._question_digest)
        numbers = [number for number in range(1, document.count + 1) if number not in settled]
        file.waiting = len(numbers)
        self.tally.pages_met += document.count
        self.tally.pages_earlier += len(settled)
        if not numbers:
            self._end_file(file)
        with contextlib.closing(document.pages(numbers)) as pages:
            for page in pages:
                self._send(file, replace(page, kind=kind))

    def _send(self, file: _OpenFile, page: Page) -> None:
        size = len(page.data)
        while not self._ended.empty() or not self._has_room(size):
            self._record_next()
        future = self._threads.submit(self._asker.ask, page)
        self._pending[future] = _PendingPage(file, page.number, size)
        self._pending_bytes += size
        future.add_done_callback(self._ended.put)

    def _has_room(self, size: int) -> bool:
        if len(self._pending) >= self._concurrency:
            return False
        return not self._pending or self._pending_bytes + size <= MAX_PENDING_BYTES

    def _record_next(self) -> None:
        """Waits for a page to end."""
        future = None
        while future is None:
            # Python runs a signal's handler only between waits, if another thread took the signal.
            with contextlib.suppress(queue.Empty):
                future = self._ended.get(timeout=0.2)
        page = self._pending.pop(future)
        self._pending_bytes -= page.size
        file = page.file
        self._journal.add_answer(file.content, self._question_digest, page.number, future.result())
        self.tally.pages_asked += 1
        file.waiting -= 1
        if not file.waiting:
            self._end_file(file)

    def _end_file(self, file: _OpenFile) -> None:
        answers = self._journal.answers(file.content, self._question_digest)
        row = results.result_row(file.name, self._form, answers)
        # If the job is killed before the new record is set, the old one must not claim this result.
        self._journal.forget_file(file.name)
        try:
            if row["result"]:
                self._write_result(file)
            else:
                self._output.remove(file.name, self._form)
        except OSError as error:
            if error.errno not in NAME_ERRORS:
                raise
            cause = f"its result cannot be written: {error.strerror}"
            self._end(file.name, FileRecord(results.unread_row(file.name, Status.FAILED, cause)))
        else:
            self._end(file.name, FileRecord(row, file.stamp, file.content, self._recipe))

    def _write_result(self, file: _OpenFile) -> None:
        answers = self._journal.answers(file.content, self._question_digest)
        if self._form is Format.JSON:
            pieces = results.json_pieces(file.name, answers, self._question.schema is not None)
        else:
            pieces = results.markdown_pieces(answers, self._question.keep_special_tokens)
        self._output.write(file.name, self._form, pieces)

    def _keep(self, name: Path, record: FileRecord) -> None:
        self.tally.pages_met += record.row["pages"]
        self.tally.pages_earlier += record.row["pages"]
        self._end(name, record)

    def _end_unread(self, name: Path, status: Status, reason: str) -> None:
        earlier = self._journal.find_file(name)
        if status is Status.FAILED and earlier and earlier.row["result"]:
            self._output.remove(name, self._form)  # It is of what the file used to hold.
        self._end(name, FileRecord(results.unread_row(name, status, reason)))

    def _end(self, name: Path, record: FileRecord) -> None:
        self._journal.set_file(name, record)
        row = record.row
        self.tally.files[row["status"]] += 1
        unanswered = {key: len(row[key]) for key in (Status.CUT_OFF, Status.LOOPED, Status.FAILED)}
        self.tally.pages.update(unanswered)
        self.tally.pages[Status.ANSWERED] += row["pages"] - sum(unanswered.values())
        self.tally.pages["retried"] += len(row["retried"])
        self._report(row)


def _question_digest(question: Question, model: api.ModelInfo) -> str:
    """Covers all that changes an answer, other than the page."""
    adapter = question.model if question.model in model.adapters else ""
    asked = asdict(replace(question, model=adapter))
    del asked["embed"]  # The model decides this, and journals that lack it must stay valid.
    described = json.dumps([asked, model.checkpoint_digest or model.name, model.precision])
    return blake3(described.encode()).hexdigest(16)


def _is_named_as_media(name: Path) -> bool:
    media_type = mimetypes.guess_type(f"file{name.suffix}")[0] or ""
    return media_type.startswith(MEDIA_TYPES) and media_type not in OTHER_TYPES
