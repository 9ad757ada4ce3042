"""Tries each new grammar in a process of its own, before any replica sees it.

A grammar of a few hundred kilobytes can overflow llguidance's stack, or keep it busy for minutes.
Neither can be caught or stopped from within.
"""

import asyncio
import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from blake3 import blake3
from llguidance.gbnf_to_lark import any_to_lark

from triptych.runners.interface.errors import GrammarError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.tokenizer.grammars import GrammarCompiler

SECONDS, BYTES = 3, 1 << 30  # Of processor time and memory, for one grammar.
STACK_BYTES = 1 << 20  # Less than any replica's threads have.
WORKERS, KEPT_VERDICTS = 2, 64
UNPARSED_GRAMMAR = "lark_or_gbnf"  # In place of "lark_grammar", for text in either syntax.


class GrammarValidator:
    """It starts no process until the first grammar comes."""

    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int) -> None:
        self._command = [
            sys.executable,
            "-m",
            __name__,
            str(checkpoint.folder),
            str(vocabulary_size),
        ]
        self._threads = ThreadPoolExecutor(WORKERS, "trials")
        self._workers: dict[int, subprocess.Popen[bytes]] = {}  # By thread.
        self._verdicts: OrderedDict[bytes, asyncio.Future[dict[str, str]]] = OrderedDict()

    async def approve(self, grammar: str) -> str:
        """Returns it in llguidance's own form. Raises GrammarError."""
        key, loop = blake3(data := grammar.encode()).digest(), asyncio.get_running_loop()
        verdict = self._verdicts.pop(key, None) or loop.run_in_executor(
            self._threads, self._try, data
        )
        self._verdicts[key] = verdict
        if len(self._verdicts) > KEPT_VERDICTS:
            self._verdicts.popitem(last=False)
        if "error" in (result := await asyncio.shield(verdict)):
            self._verdicts.pop(key, None)
            raise GrammarError(result["error"])
        return result["grammar"]

    def _try(self, grammar: bytes) -> dict[str, str]:
        worker = self._workers.get(thread := threading.get_ident())
        if worker is None or worker.poll() is not None:
            pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
            worker = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=nowhere, process_group=0
            )
            self._workers[thread] = worker
        assert worker.stdin and worker.stdout
        with contextlib.suppress(OSError, ValueError):
            worker.stdin.write(grammar + b"\n")
            worker.stdin.flush()
            return dict(json.loads(worker.stdout.readline()))
        _end(self._workers.pop(thread))
        return {
            "error": f"it is too large or too deep to compile in {SECONDS} s and {BYTES >> 20} MiB"
        }

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            _end(worker)


def _end(worker: "subprocess.Popen[bytes]") -> None:
    worker.kill()
    with contextlib.suppress(OSError), worker:  # Leaving closes its pipes, and waits for it.
        pass


def _verdict(grammars: GrammarCompiler, line: bytes) -> dict[str, str]:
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


def _work(folder: str, vocabulary_size: str) -> None:
    """Ends when the gateway does, since its input does."""
    grammars = GrammarCompiler(Checkpoint(Path(folder)), int(vocabulary_size), kept=0)
    with contextlib.suppress(GrammarError):
        grammars.start('start: "warm"')
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            print(json.dumps(thread.submit(_verdict, grammars, line).result()), flush=True)


if __name__ == "__main__":
    _work(*sys.argv[1:])
