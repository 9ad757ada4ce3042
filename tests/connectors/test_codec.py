from pathlib import Path

import msgpack
import pytest
import torch
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

from triptych.connectors import codec

EMBEDDING = torch.arange(6.0).view(2, 3)
ENTRY = codec.encode(b"key", EMBEDDING)
TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", TYPES)
def test_an_entry_is_of_format_1_as_its_libraries_read_it(dtype):
    embedding = torch.randn(3, 5).to(dtype).T
    entry = codec.encode(b"key", embedding)
    length = int.from_bytes(entry[4:8], "little")
    payload = entry[8 + length :]
    header = {"version": 1, "key": b"key", "checksum": blake3(payload).digest()}
    assert (entry[:4], msgpack.unpackb(entry[8 : 8 + length])) == (b"TRPT", header)
    torch.testing.assert_close(load(payload), {"embedding": embedding}, atol=0, rtol=0)


def test_a_stored_version_1_entry_opens():
    entry = Path(__file__).with_name("version-1.entry").read_bytes()
    assert torch.equal(codec.decode(bytes(32), entry), EMBEDDING)


def test_an_embedding_is_read_where_it_lies():
    entry = codec.write(b"key", EMBEDDING)
    embedding = codec.decode(b"key", entry, sealed=False)
    assert embedding.data_ptr() == entry.ctypes.data + len(entry) - EMBEDDING.nbytes
    with pytest.raises(codec.BadEntryError, match="checksum"):
        codec.decode(b"key", entry)


def test_an_entry_under_another_key_is_refused():
    with pytest.raises(codec.BadEntryError, match="another key"):
        codec.decode(b"other", ENTRY)


def test_any_cut_or_flipped_bit_is_noticed():
    for at in range(len(ENTRY)):
        flips = [ENTRY[:at] + bytes([ENTRY[at] ^ 1 << bit]) + ENTRY[at + 1 :] for bit in range(8)]
        for damaged in (ENTRY[:at], *flips):
            with pytest.raises(codec.BadEntryError):
                codec.decode(b"key", damaged)


@given(st.binary(max_size=60))
def test_any_header_is_refused_cleanly(header):
    with pytest.raises(codec.BadEntryError):
        codec.decode(b"key", codec.MAGIC + len(header).to_bytes(4, "little") + header)


@pytest.mark.parametrize("dtype", TYPES)
def test_an_entry_keeps_its_type_and_reads_as_float32_without_torch(dtype):
    embedding = torch.randn(5, 7).to(dtype)
    entry = codec.encode(b"key", embedding)
    assert codec.decode(b"key", entry).dtype == dtype
    array = codec.decode_array(b"key", entry)
    assert (array.dtype, array.tolist()) == ("float32", embedding.tolist())
