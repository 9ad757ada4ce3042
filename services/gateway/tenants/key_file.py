"""A tenant's file of keys, which may be rewritten at any time."""

import logging
import re
from pathlib import Path

log = logging.getLogger(__name__)

MIN_KEY_LENGTH = 16  # So that no key which is cut short can be guessed.
MAX_FILE_BYTES = 1 << 20
_COMMENT = re.compile(r"(^|\s)#.*")
_KEY = re.compile(rf"[!-~]{{{MIN_KEY_LENGTH},}}")


class KeyFile:
    """Holds the last usable keys of a file. Its methods block, and never log the file's content."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._problem = ""
        self.keys: frozenset[str] = frozenset()
        self._last_read = self._read()
        self.keys = self._last_read

    def refresh(self) -> bool:
        """Reads the file again, and returns whether `keys` has changed.

        New keys count once two reads in a row agree, since a writer may be halfway through.
        """
        found = self._read()
        is_settled = found == self._last_read
        self._last_read = found
        if not is_settled or found == self.keys:
            return False
        self.keys = found
        return True

    def _read(self) -> frozenset[str]:
        """Returns the file's keys, or the present ones if the file is unusable.

        A file that is deleted or emptied has none, since that is how people revoke a last key.
        """
        try:
            with self._path.open("rb") as file:
                found = _parse(file.read(MAX_FILE_BYTES + 1))
            self._check_not_cut(found)
        except FileNotFoundError:
            found = frozenset()
        except OSError as error:
            self._report(f"is unusable: {error.strerror}. Its earlier keys stay.")
            return self.keys
        except ValueError as error:
            self._report(f"is unusable: {error}. Its earlier keys stay.")
            return self.keys
        self._report("" if found else "is missing or has no key, so no key opens its tenant.")
        return found

    def _check_not_cut(self, found: frozenset[str]) -> None:
        removed = self.keys - found
        for added in found - self.keys:
            if any(key.startswith(added) for key in removed):
                raise ValueError("one of its keys is only the start of an earlier key")

    def _report(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.warning("%s %s", self._path, problem)
        self._problem = problem


def _parse(data: bytes) -> frozenset[str]:
    """Raises ValueError, with a cause that quotes nothing of the file."""
    import webencodings  # A server without tenants starts without it.

    if len(data) > MAX_FILE_BYTES:
        raise ValueError("it is larger than 1 MiB")
    text, _ = webencodings.decode(data, "utf-8")
    keys = set()
    for number, line in enumerate(text.splitlines(), start=1):
        for key in _COMMENT.sub("", line).replace(",", " ").split():
            if not _KEY.fullmatch(key):
                cause = f"a key needs {MIN_KEY_LENGTH} or more printable ASCII characters"
                raise ValueError(f"on line {number}, {cause}")
            keys.add(key)
    return frozenset(keys)
