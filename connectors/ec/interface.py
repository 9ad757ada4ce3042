"""The contract that every EC back end keeps. tests/connectors/test_ec.py checks it."""

from collections.abc import Sequence
from typing import Protocol


class EcError(Exception):
    """The back end cannot be opened, or cannot keep an entry."""


class EcConnector(Protocol):
    """A bounded cache of opaque entries. Any entry may vanish at any time.

    A back end that is down looks empty. Readers check entries themselves, with the codec.
    """

    async def has(self, mm_hashes: Sequence[bytes]) -> list[bool]:
        """Counts as a use of the entries, since a pull usually follows."""

    async def push(self, mm_hash: bytes, entry: bytes) -> None:
        """Replaces any earlier entry. Readers see all of it or none. Raises EcError."""

    async def pull(self, mm_hash: bytes) -> bytes | None:
        """Never waits for a push."""

    async def close(self) -> None: ...
