"""Tries each new grammar in a process of its own, before any replica sees it.

A grammar of a few hundred kilobytes can overflow llguidance's stack, or keep it busy for minutes.
Neither can be caught or stopped from within.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import TypeVar

import psutil
from blake3 import blake3
from llguidance.gbnf_to_lark import any_to_lark

from triptych.runners.interface.errors import GrammarError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.runtime.fair_threads import FairThreads, Waiting
from triptych.services.runtime.fairness import Share
from triptych.services.tokenizer.grammars import BYTE_SECONDS, GrammarCompiler

T = TypeVar("T")

# One grammar may take this much processor time and memory.
MAX_SECONDS = 3
MAX_BYTES = 1 << 30
STACK_BYTES = 1 << 20  # This is less than any replica's threads have.
WORKERS = 2
CACHED_BYTES = 32 << 20  # Thousands of schemas, so that a burst of new ones evicts none in use.
ENTRY_BYTES = 256  # What the cache holds for a grammar beside its text.
UNPARSED_GRAMMAR = "lark_or_gbnf"  # This key replaces "lark_grammar" for text in either syntax.


class _ValidGrammars:
    """The most recently used grammars that have compiled, by digest. Any thread may use it."""

    def __init__(self) -> None:
        self._grammars = OrderedDict[bytes, str]()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> str | None:
        with self._lock:
            if key in self._grammars:
                self._grammars.move_to_end(key)
            return self._grammars.get(key)

    def add(self, key: bytes, grammar: str) -> None:
        with self._lock:
            if key not in self._grammars:
                self._grammars[key] = grammar
                self._bytes += len(grammar) + ENTRY_BYTES
            while self._bytes > CACHED_BYTES:
                _, evicted = self._grammars.popitem(last=False)
                self._bytes -= len(evicted) + ENTRY_BYTES


@dataclass(frozen=True)
class GrammarTurns:
    """One request's turns at writing and validating grammars."""

    validator: "GrammarValidator"
    share: Share
    waiting: Waiting
    request_bytes: int

    async def write(self, function: Callable[[], T]) -> T:
        """Runs a function that writes a grammar's text. It waits for no compiling."""
        seconds = self.request_bytes * BYTE_SECONDS
        return await self.validator.writing_threads.run(function, self.share, seconds, self.waiting)

    async def validate(self, grammar: str) -> str:
        """Returns the grammar in llguidance's own form. Raises GrammarError."""
        return await self.validator.validate(grammar, self.share, self.waiting)


class GrammarValidator:
    """Compiles grammars in worker processes, none of which starts until the first grammar comes.

    New grammars wait in fair order. One that has compiled before does not wait.
    """

    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int) -> None:
        arguments = [str(checkpoint.folder), str(vocabulary_size)]
        self._command = [sys.executable, "-m", __name__, *arguments]
        self.writing_threads = FairThreads(WORKERS, "grammar-writer")
        self._compiling_threads = FairThreads(WORKERS, "grammar-validator")
        self._workers: dict[int, Popen[bytes]] = {}  # Each compiling thread has its own worker.
        self._valid = _ValidGrammars()

    async def validate(self, grammar: str, share: Share, waiting: Waiting) -> str:
        data = grammar.encode()
        key = blake3(data).digest()
        check = partial(self._check, key, data)
        seconds = len(data) * BYTE_SECONDS
        return self._valid.get(key) or await self._compiling_threads.run(
            check, share, seconds, waiting
        )

    def _check(self, key: bytes, data: bytes) -> str:
        known = self._valid.get(key)  # Another request may have brought it during the wait.
        if known:
            return known
        result = self._ask_worker(data)
        if "error" in result:
            raise GrammarError(result["error"])
        self._valid.add(key, result["grammar"])
        return result["grammar"]

    def _ask_worker(self, grammar: bytes) -> dict[str, str]:
        thread = threading.get_ident()
        worker = self._workers.get(thread)
        if worker is None or worker.poll() is not None:
            worker = Popen(self._command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, process_group=0)
            self._workers[thread] = worker
        assert worker.stdin and worker.stdout
        with contextlib.suppress(OSError, ValueError):
            worker.stdin.write(grammar + b"\n")
            worker.stdin.flush()
            return dict(json.loads(worker.stdout.readline()))
        _kill(self._workers.pop(thread))
        limits = f"{MAX_SECONDS} s and {MAX_BYTES >> 20} MiB"
        return {"error": f"it is too large or too deep to compile in {limits}"}

    def close(self) -> None:
        self._compiling_threads.close()
        self.writing_threads.close()
        for worker in list(self._workers.values()):
            _kill(worker)


def _kill(worker: Popen[bytes]) -> None:
    worker.kill()
    with contextlib.suppress(OSError), worker:  # The exit closes the pipes and reaps the worker.
        pass


def _compile(grammars: GrammarCompiler, line: bytes) -> dict[str, str]:
    parts = json.loads(line)
    try:
        for part in parts["grammars"]:
            if UNPARSED_GRAMMAR in part:
                part["lark_grammar"] = any_to_lark(part.pop(UNPARSED_GRAMMAR))
    except Exception as error:  # The converter raises plain exceptions.
        return {"error": f"it is neither Lark nor GBNF: {error!s:.200}"}
    grammar = json.dumps(parts)
    try:
        grammars.start(grammar)
    except GrammarError as error:
        return {"error": str(error)}
    return {"grammar": grammar}


def _run_worker(folder: str, vocabulary_size: str) -> None:
    """Compiles a grammar for each line of stdin, and so ends when the gateway does."""
    grammars = GrammarCompiler(Checkpoint(Path(folder)), int(vocabulary_size), cache_size=0)
    with contextlib.suppress(GrammarError):
        grammars.start('start: "warm"')
    address_space = psutil.Process().memory_info().vms + MAX_BYTES
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            print(json.dumps(thread.submit(_compile, grammars, line).result()), flush=True)


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
