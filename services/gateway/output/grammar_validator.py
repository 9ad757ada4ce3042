"""Tries each new grammar in a process of its own, before any replica sees it.

A grammar of a few hundred kilobytes can overflow llguidance's stack, or keep it busy for minutes.
Neither can be caught or stopped from within.
"""

import asyncio
import contextlib
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import psutil
from blake3 import blake3
from jinja2.utils import LRUCache
from llguidance.gbnf_to_lark import any_to_lark

from triptych.runners.interface.errors import GrammarError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.tokenizer.grammars import GrammarCompiler

# One grammar may take this much processor time and memory.
MAX_SECONDS = 3
MAX_BYTES = 1 << 30
STACK_BYTES = 1 << 20  # This is less than any replica's threads have.
WORKERS = 2
CACHED_RESULTS = 64
UNPARSED_GRAMMAR = "lark_or_gbnf"  # This key replaces "lark_grammar" for text in either syntax.


class GrammarValidator:
    """Compiles grammars in worker processes, none of which starts until the first grammar comes."""

    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int) -> None:
        arguments = str(checkpoint.folder), str(vocabulary_size)
        self._command = [sys.executable, "-m", __name__, *arguments]
        self._threads = ThreadPoolExecutor(WORKERS, "grammar-validator")
        self._workers: dict[int, Popen[bytes]] = {}  # Each thread has its own worker.
        self._results = LRUCache(CACHED_RESULTS)  # A grammar's digest gives its result's future.

    async def validate(self, grammar: str) -> str:
        """Returns the grammar in llguidance's own form. Raises GrammarError."""
        key = blake3(data := grammar.encode()).digest()
        loop = asyncio.get_running_loop()
        if key not in self._results:
            self._results[key] = loop.run_in_executor(self._threads, self._ask_worker, data)
        result: dict[str, str] = await asyncio.shield(self._results[key])
        if "error" in result:
            if key in self._results:
                del self._results[key]
            raise GrammarError(result["error"])
        return result["grammar"]

    def _ask_worker(self, grammar: bytes) -> dict[str, str]:
        worker = self._workers.get(thread := threading.get_ident())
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
        self._threads.shutdown(wait=False, cancel_futures=True)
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
    try:
        grammars.start(grammar := json.dumps(parts))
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
