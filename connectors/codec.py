"""Embeddings as bytes, for stores and the wire.

An entry is the four bytes "TRPT", a little-endian uint32 with the header's length, a msgpack map
{"version", "key", "checksum"}, and a safetensors file with the tensor "embedding". The checksum is
that file's BLAKE3 digest. The key says what the entry is for, so that one filed under the wrong
name is refused.

The safetensors library copies a tensor several times under the GIL, so this module writes and reads
that format's header itself. An entry's values are copied once as it is written, and not as it is
read.
"""

import io
import json
import math
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Bytes = NDArray[np.uint8]

MAGIC = b"TRPT"
VERSION = 1
ALIGNMENT = 64  # The values of a new entry begin at a multiple of this.
_PREFIX = struct.Struct("<4sI")
_TABLE_LENGTH = struct.Struct("<Q")
_TYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_NO_CHECKSUM = bytes(32)


class BadEntryError(ValueError):
    """The bytes are cut short, corrupt, of an unknown version, or for another key."""


def new_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


def to_bytes(data: Bytes) -> bytes:
    """Unlike `bytes(data)`, it copies without the GIL."""
    buffer = io.BytesIO(bytes(len(data)))
    np.frombuffer(buffer.getbuffer(), np.uint8)[:] = data
    return buffer.getvalue()


def write(key: bytes, embedding: "Tensor", allocate: Callable[[int], Bytes] = new_bytes) -> Bytes:
    """Writes an entry that lacks only its checksum, which `seal` adds."""
    import torch

    [kind] = (k for k, name in _TYPE_NAMES.items() if getattr(torch, name) == embedding.dtype)
    tensor = {"dtype": kind, "shape": embedding.shape, "data_offsets": [0, embedding.nbytes]}
    header = _header(key, _NO_CHECKSUM)
    table = json.dumps({"embedding": tensor}).encode()
    table += b" " * (-(len(header) + _TABLE_LENGTH.size + len(table)) % ALIGNMENT)
    head = header + _TABLE_LENGTH.pack(len(table)) + table
    entry = allocate(len(head) + embedding.nbytes)
    entry[: len(head)] = np.frombuffer(head, np.uint8)
    values = torch.from_numpy(entry[len(head) :]).view(embedding.dtype)
    values.view(embedding.shape).copy_(embedding)
    return entry


def seal(key: bytes, entry: Bytes) -> Bytes:
    """Adds the checksum in place, and returns the entry."""
    length = len(_header(key, _NO_CHECKSUM))
    entry[:length] = np.frombuffer(_header(key, blake3(entry[length:].data).digest()), np.uint8)
    return entry


def encode(key: bytes, embedding: "Tensor") -> bytes:
    return to_bytes(seal(key, write(key, embedding)))


def decode(key: bytes, entry: Bytes | bytes, sealed: bool = True) -> "Tensor":
    """Returns an entry's embedding, in the entry's own memory if that is writable and aligned."""
    import torch

    kind, values = _values(key, entry, sealed)
    tensor = torch.from_numpy(np.require(values, requirements=("A", "W")))
    return tensor.view(getattr(torch, _TYPE_NAMES[kind]))


def decode_array(key: bytes, entry: bytes) -> NDArray[Any]:
    """Reads an entry's embedding as float32, in a process that has no torch."""
    kind, values = _values(key, entry, sealed=True)
    if kind == "BF16":  # NumPy lacks this type, which is a float32's upper half.
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype("<f4", copy=False)


def _header(key: bytes, checksum: bytes) -> bytes:
    fields: bytes = msgpack.packb({"version": VERSION, "key": key, "checksum": checksum})
    return _PREFIX.pack(MAGIC, len(fields)) + fields


def _values(key: bytes, entry: Bytes | bytes, sealed: bool) -> tuple[str, NDArray[Any]]:
    payload = _payload(key, np.frombuffer(entry, np.uint8), sealed)
    try:
        [length] = _TABLE_LENGTH.unpack_from(payload.data)
        start = _TABLE_LENGTH.size + length
        tensor = json.loads(payload[_TABLE_LENGTH.size : start].tobytes())["embedding"]
        kind = tensor["dtype"]
        shape = tensor["shape"]
        offset = start + tensor["data_offsets"][0]
        values = np.frombuffer(payload, _NUMPY_TYPES[kind], math.prod(shape), offset)
    except (struct.error, ValueError, TypeError, LookupError):
        raise BadEntryError("it holds no embedding") from None
    return kind, values.reshape(shape)


def _payload(key: bytes, entry: Bytes, sealed: bool) -> Bytes:
    try:
        magic, length = _PREFIX.unpack_from(entry.data)
        header = msgpack.unpackb(entry[_PREFIX.size : _PREFIX.size + length].data)
        version = header["version"]
        found_key = header["key"]
        checksum = header["checksum"]
    except (struct.error, ValueError, TypeError, KeyError, msgpack.UnpackException):
        raise BadEntryError("the header is unreadable") from None
    payload = entry[_PREFIX.size + length :]
    if (magic, version) != (MAGIC, VERSION):
        raise BadEntryError("the format is unknown")
    if found_key != key:
        raise BadEntryError("the entry is for another key")
    if sealed and checksum != blake3(payload.data).digest():
        raise BadEntryError("the checksum is wrong")
    return payload
