"""The memory that a replica lets others read, each part under a secret key."""

import secrets

from blake3 import blake3

from triptych.connectors.transports.interface import Bytes, Memory, TransportError

KEY_BYTES = 32


class Exports:
    """Keys are given out only in replies to calls that carried the cluster token."""

    def __init__(self) -> None:
        self._by_digest: dict[
            bytes, Memory
        ] = {}  # So that a look-up's time tells nothing of a key.

    def add(self, memory: Memory) -> bytes:
        key = secrets.token_bytes(KEY_BYTES)
        self._by_digest[blake3(key).digest()] = memory
        return key

    def find(self, key: bytes) -> Memory:
        if (memory := self._by_digest.get(blake3(key).digest())) is None:
            raise TransportError("no memory has this key")
        return memory


def read_checked(memory: Memory, offset: int, size: int) -> Bytes:
    """Reads a region that another process has asked for."""
    if offset + size > memory.size or offset % memory.alignment or size % memory.alignment:
        raise TransportError(f"{size} bytes at {offset} are no region of this memory")
    return memory.read(offset, size)
