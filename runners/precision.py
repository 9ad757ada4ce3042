"""The precisions that runners compute in. Imports no torch."""

from enum import StrEnum


class Precision(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"

    def resolve(self) -> "Precision":
        return Precision.FLOAT32
