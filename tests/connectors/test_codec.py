from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from triptych.connectors import codec

TENSORS = {"embedding": torch.arange(6.0).view(2, 3)}
ENTRY = codec.encode(b"key", TENSORS)


def test_round_trip_keeps_type_and_shape():
    tensors = {"a": torch.randn(3, 5).bfloat16().T, "b": torch.tensor([1, 2])}
    torch.testing.assert_close(
        codec.decode(b"k", codec.encode(b"k", tensors)), tensors, atol=0, rtol=0
    )


def test_a_stored_version_1_entry_opens():
    entry = Path(__file__).with_name("version-1.entry").read_bytes()
    assert torch.equal(codec.decode(bytes(32), entry)["embedding"], TENSORS["embedding"])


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_entry_keeps_its_type_and_reads_as_float32_without_torch(dtype):
    embedding = torch.randn(5, 7).to(dtype)
    entry = codec.encode(b"key", {"embedding": embedding})
    assert codec.decode(b"key", entry)["embedding"].dtype == dtype
    array = codec.decode_array(b"key", entry, "embedding")
    assert (array.dtype, array.tolist()) == ("float32", embedding.tolist())
