"""Entries and handles that the release wrote outlive an upgrade."""

import struct

import msgpack
import numpy as np
import safetensors.numpy
from blake3 import blake3

from triptych import image

from .checkpoint import picture
from .facts import DATA, pinned

HANDLE = (DATA / "handle.txt").read_text().strip()
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
# The release's answer. Each token leads the next best by 0.005 or more, far above rounding.
TOKENS = [230, 196, 120, 222, 261, 258, 123, 32]


def hashes(kind):
    return [line.split()[1] for line in pinned("mm-hashes.txt") if line.startswith(f"{kind} ")]


def read_entry(path):
    """By the description of format version 1 in connectors/codec.py."""
    entry = path.read_bytes()
    magic, length = struct.unpack_from("<4sI", entry)
    header, payload = msgpack.unpackb(entry[8 : 8 + length]), entry[8 + length :]
    assert (magic, header["version"], header["key"].hex()) == (b"TRPT", 1, path.stem)
    assert header["checksum"] == blake3(payload).digest()
    return safetensors.numpy.load(payload)["embedding"]


def test_a_released_handle_alone_is_answered_from_released_entries(upgraded, apart):
    stored = upgraded.client.generate([image(HANDLE), "What?"], **GREEDY)
    fresh = apart.client.generate([picture(), "What?"], cache_salt="fresh", **GREEDY)
    assert (stored.usage.media_units, stored.usage.encoded_units) == (3, 0)
    assert (fresh.usage.media_units, fresh.usage.encoded_units) == (3, 3)
    assert stored.choices[0].token_ids == fresh.choices[0].token_ids == TOKENS


def test_the_picture_itself_finds_the_released_entries(upgraded, store_folder):
    assert upgraded.client.generate(["And", picture()], **GREEDY).usage.encoded_units == 0
    [handle] = upgraded.client.encode([picture()], embeddings=True)
    assert handle.url.startswith("triptych:")
    for mm_hash, embedding in zip(hashes("plain"), handle.embeddings, strict=True):
        released = DATA / "store" / f"{mm_hash}.entry"
        assert np.array_equal(embedding, read_entry(released))
        assert (store_folder / released.name).read_bytes() == released.read_bytes()


def test_new_entries_have_the_released_names_format_and_values(upgraded, store_folder):
    before = set(store_folder.iterdir())
    upgraded.client.encode([picture()], cache_salt="salt")
    written = [store_folder / f"{mm_hash}.entry" for mm_hash in hashes("salted")]
    assert set(store_folder.glob("*.entry")) - before == set(written)
    for path, mm_hash in zip(written, hashes("plain"), strict=True):
        released = read_entry(DATA / "store" / f"{mm_hash}.entry")
        np.testing.assert_allclose(read_entry(path), released, atol=1e-3)
