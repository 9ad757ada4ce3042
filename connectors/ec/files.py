"""Entries as files in a folder, for /dev/shm or a shared volume. They survive restarts."""

import asyncio
import contextlib
import os
import re
import stat
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from triptych.connectors.ec.interface import EcError

DEFAULT_MAX_MB = 1024

# Eviction touches only these names, so the folder may hold other files.
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{32}\.partial)")


class FileConnector:
    """An EC back end in a folder. It evicts by modification time, which each use renews."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        size = options.pop("max_mb", str(DEFAULT_MAX_MB))
        if parts.netloc or not parts.path or options or not size.isdecimal() or not int(size):
            raise EcError(f"{url!r} should be file:///FOLDER or file:///FOLDER?max_mb=N")
        self._folder = Path(unquote(parts.path))
        self._max_bytes = int(size) << 20
        # Listing the folder is slow, so each listing frees room for several pushes. With
        # several writers, the folder can exceed its bound by this much for each of the others.
        self._slack = self._max_bytes // 16
        self._headroom = 0
        self._lock = threading.Lock()
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            _make_private(self._folder)
        except OSError as error:
            raise EcError(f"cannot use {self._folder} for embeddings: {error.strerror}") from None

    def _path(self, mm_hash: bytes) -> Path:
        return self._folder / f"{mm_hash.hex()}.entry"

    async def has(self, mm_hashes: Sequence[bytes]) -> list[bool]:
        return await asyncio.to_thread(lambda: [_use(self._path(h)) for h in mm_hashes])

    async def push(self, mm_hash: bytes, entry: bytes) -> None:
        if len(entry) > self._max_bytes:
            raise EcError(f"an entry of {len(entry)} bytes exceeds the store's {self._max_bytes}")
        await asyncio.to_thread(self._write, self._path(mm_hash), entry)

    async def pull(self, mm_hash: bytes) -> bytes | None:
        return await asyncio.to_thread(_read, self._path(mm_hash))

    async def close(self) -> None:
        """Nothing stays open."""

    def _write(self, path: Path, entry: bytes) -> None:
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            # Cleaners of /tmp delete folders.
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._make_headroom(len(entry))
            partial.touch(0o600, exist_ok=False)
            _restrict(partial, _entry_mode(self._folder))
            partial.write_bytes(entry)
            partial.replace(path)
            _use(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise EcError(f"cannot write to {self._folder}: {error.strerror}") from None

    def _make_headroom(self, size: int) -> None:
        with self._lock:
            if size > self._headroom:
                self._headroom = max(size, self._slack)
                self._evict_to(self._max_bytes - self._headroom)
            self._headroom -= size

    def _evict_to(self, target: int) -> None:
        files = []
        for path in self._folder.iterdir():
            if _OURS.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total <= target:
                break
            path.unlink(missing_ok=True)
            total -= size


def _entry_mode(folder: Path) -> int:
    """Only its owner may read an entry, since a picture can be recovered from its embedding.

    A folder with the setgid bit, such as a Kubernetes volume under fsGroup, is shared with its
    group on purpose. That lets replicas run as different users.
    """
    return 0o660 if folder.stat().st_mode & stat.S_ISGID else 0o600


def _make_private(folder: Path) -> None:
    """Takes other users' access from the entries that are there, and from their folder unless it
    has other uses, as /dev/shm has."""
    paths = list(folder.iterdir())
    entries = [path for path in paths if _OURS.fullmatch(path.name)]
    entry_mode = _entry_mode(folder)
    for entry in entries:
        if not entry.is_symlink():
            _restrict(entry, entry_mode)
    mode = folder.stat().st_mode
    if len(entries) == len(paths) and not mode & stat.S_ISVTX:
        others = stat.S_IRWXO if mode & stat.S_ISGID else stat.S_IRWXO | stat.S_IRWXG
        _restrict(folder, stat.S_IMODE(mode) & ~others)


def _restrict(path: Path, mode: int) -> None:
    # It may be evicted, or another user's, or on a volume that is read-only or has no modes.
    with contextlib.suppress(OSError):
        if stat.S_IMODE(path.stat().st_mode) != mode:
            path.chmod(mode)


def _use(path: Path) -> bool:
    now = time.time_ns()  # Finer than the kernel's own stamps, which would tie.
    try:
        os.utime(path, ns=(now, now))
    except OSError:
        return os.access(path, os.R_OK)  # A reader may lack the right to write.
    return True


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if _use(path) else None
    except OSError:
        return None
