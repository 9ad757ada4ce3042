"""The precisions that runners compute in."""

from enum import StrEnum


class Precision(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT16 = "int16"
    INT8 = "int8"
    INT4 = "int4"


INTEGERS = (Precision.INT16, Precision.INT8, Precision.INT4)  # Only a CPU computes in these.
# These keep KV and activations in float32. int16 differs only inside the products with weights.
FLOAT32_STATE = (Precision.FLOAT32, Precision.INT16)
