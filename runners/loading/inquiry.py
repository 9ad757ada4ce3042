"""Asks transformers about a checkpoint, without importing it into a process that has not.

Importing transformers, and torch with it, costs seconds, and hundreds of megabytes that are never
returned. So such a process asks in a child process, and callers keep answers in the disk cache.
"""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.disk_cache import disk_cached

# A module's own function. It imports transformers itself, returns JSON, and may raise SetupError.
Question = Callable[[Path], Any]


def cache_kind(question: Question, revision: int) -> str:
    """Names a question's answers in the disk cache. Raise `revision` when they would change."""
    return f"{question.__module__} {question.__name__} {revision} {version('transformers')}"


def ask(question: Question, folder: Path) -> Any:
    if "transformers" in sys.modules:
        return json.loads(json.dumps(question(folder)))
    # -P keeps files in the working directory from shadowing modules.
    command = [sys.executable, "-P", "-m", __name__, question.__module__, question.__name__]
    child = subprocess.run([*command, str(folder)], stdout=subprocess.PIPE, process_group=0)
    if child.returncode:
        cause = f"transformers' process ended with status {child.returncode}"
        raise SetupError(f"cannot read {folder}: {cause}")
    reply = json.loads(child.stdout.splitlines()[-1])  # A library may print before it.
    if "error" in reply:
        raise SetupError(reply["error"])
    return reply["answer"]


def ask_about_config(question: Question, revision: int, checkpoint: Checkpoint) -> Any:
    """Asks what the config alone decides, and keeps the answer in the disk cache."""
    kind = f"{cache_kind(question, revision)} {json.dumps(checkpoint.config)}"
    return disk_cached(kind, [], lambda: ask(question, checkpoint.folder))


def one_line(error: Exception) -> str:
    """Shortens a library's message, to fit in a SetupError."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def _answer(module: str, name: str, folder: str) -> dict[str, Any]:
    try:
        return {"answer": getattr(importlib.import_module(module), name)(Path(folder))}
    except SetupError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print(json.dumps(_answer(*sys.argv[1:])), flush=True)
    os._exit(0)  # An orderly exit with torch loaded takes a second, and the parent waits.
