"""A disk cache for values that are slow to derive from a checkpoint's files."""

import contextlib
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from blake3 import blake3


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def make_private_folder(folder: Path) -> None:
    """Keeps other users out of a cache, which may hold a private model's files or its weights.
    A folder with the setgid bit is shared with its group on purpose."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    mode = stat.S_IMODE(folder.stat().st_mode)
    others = stat.S_IRWXO if mode & stat.S_ISGID else stat.S_IRWXO | stat.S_IRWXG
    if mode & others:
        with contextlib.suppress(OSError):  # Only its owner may change it.
            folder.chmod(mode & ~others)


def disk_cached(kind: str, files: Iterable[Path], derive: Callable[[], Any]) -> Any:
    """Returns derive()'s JSON value, cached until a file changes or the entry is unreadable."""
    stats = [(path.name, path.stat()) for path in files]
    stamps = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    key = blake3(repr((kind, stamps)).encode()).hexdigest(16)
    entry = cache_home() / "triptych" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(entry.read_bytes())
    value = derive()
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        make_private_folder(entry.parent)
        partial = entry.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps(value))
        partial.replace(entry)
    return value
