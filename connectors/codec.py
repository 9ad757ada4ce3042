"""Tensors as bytes, for stores and the wire.

An entry is the four bytes "TRPT", a little-endian uint32 with the header's length, a msgpack map
{"version", "key", "checksum"}, and a safetensors file. The checksum is that file's BLAKE3 digest.
The key says what the entry is for, so that one filed under the wrong name is refused.
"""

import struct
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np
import safetensors
from blake3 import blake3
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

MAGIC = b"TRPT"
VERSION = 1
_PREFIX = struct.Struct("<4sI")
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class BadEntryError(ValueError):
    """The bytes are cut short, corrupt, of an unknown version, or for another key."""


def encode(key: bytes, tensors: dict[str, "Tensor"]) -> bytes:
    from safetensors.torch import save

    payload = save({name: x.contiguous() for name, x in tensors.items()})
    header = msgpack.packb({"version": VERSION, "key": key, "checksum": blake3(payload).digest()})
    return b"".join([_PREFIX.pack(MAGIC, len(header)), header, payload])


def decode(key: bytes, entry: bytes) -> dict[str, "Tensor"]:
    from safetensors.torch import load

    try:
        return load(_payload(key, entry))
    except safetensors.SafetensorError as error:
        raise BadEntryError(str(error)) from None


def decode_array(key: bytes, entry: bytes, name: str) -> NDArray[Any]:
    """Reads one tensor of an entry as float32, in a process that has no torch."""
    try:
        tensor = dict(safetensors.deserialize(_payload(key, entry)))[name]
        values = np.frombuffer(tensor["data"], _NUMPY_TYPES[tensor["dtype"]])
    except (safetensors.SafetensorError, KeyError) as error:
        raise BadEntryError(str(error)) from None
    if tensor["dtype"] == "BF16":  # NumPy lacks this type, which is a float32's upper half.
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype("<f4", copy=False).reshape(tensor["shape"])


def _payload(key: bytes, entry: bytes) -> bytes:
    try:
        magic, length = _PREFIX.unpack_from(entry)
        header = msgpack.unpackb(entry[_PREFIX.size : _PREFIX.size + length])
        version, found_key, checksum = header["version"], header["key"], header["checksum"]
    except (struct.error, ValueError, TypeError, KeyError, msgpack.UnpackException):
        raise BadEntryError("the header is unreadable") from None
    payload = entry[_PREFIX.size + length :]
    if (magic, version) != (MAGIC, VERSION):
        raise BadEntryError("the format is unknown")
    if found_key != key:
        raise BadEntryError("the entry is for another key")
    if checksum != blake3(payload).digest():
        raise BadEntryError("the checksum is wrong")
    return payload
