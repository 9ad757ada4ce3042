"""The structures of the native library's C interface. csrc/ describes their fields."""

import ctypes
from typing import Any

import numpy as np


def _fields(**names_by_type: str) -> list[tuple[str, Any]]:
    return [
        (name, getattr(ctypes, kind))
        for kind, names in names_by_type.items()
        for name in names.split()
    ]


class Linear(ctypes.Structure):
    _fields_ = _fields(
        c_void_p="x weight bias gain shift add out tables groups units order",
        c_int32="quant_format group_count inputs outputs format activation lora_index "
        "packed_x packed_out",
        c_float="epsilon",
    )


class LowRank(ctypes.Structure):
    _fields_ = _fields(c_void_p="down up", c_int64="rank")


class Attention(ctypes.Structure):
    _fields_ = _fields(
        c_void_p="""qkv out pages positions table_starts visible skipped block_tables rotation
            query_gain key_gain value_gain sinks""",
        c_int64="block_stride head_stride",
        c_int32="heads kv_heads head_dim padded_dim rotary_dim stores format",
        c_float="epsilon softcap",
    )


class Normalize(ctypes.Structure):
    _fields_ = _fields(c_void_p="x gain shift out", c_int32="width", c_float="epsilon")


class Scale(ctypes.Structure):
    _fields_ = _fields(
        c_void_p="x gate add out", c_int32="width gate_width sigmoid", c_float="factor softcap"
    )


class FusedMoe(ctypes.Structure):
    _fields_ = _fields(c_void_p="x logits halves out scales", c_int32="experts top_k renormalize")


class Delta(ctypes.Structure):
    _fields_ = _fields(
        c_void_p="x out states slots filter rates step_bias gain",
        c_int64="slot_stride",
        c_int32="key_heads heads key_dim value_dim taps",
        c_float="epsilon",
    )


# SamplingRow in csrc/sampling.h, as a NumPy type, since a step fills in hundreds of them.
SAMPLING_ROW = np.dtype(
    {
        "names": ["scores", "uniform", "top_p", "temperature", "min_p", "top_k", "token"],
        "formats": ["u8", "f8", "f8", "f4", "f4", "i4", "i4"],
    }
)
