"""The precisions that runners compute in. Imports no torch."""

from enum import StrEnum

from triptych.runners.errors import SetupError
from triptych.runners.kernels.build import library_path
from triptych.runners.kernels.library import FOLDER, TORCH, chosen_variant, open_library


class Precision(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"

    def resolve(self, accelerated: bool = False) -> "Precision":
        """What this choice means on this machine, or with an accelerator. Never AUTO."""
        if accelerated:
            return Precision.BFLOAT16 if self is Precision.AUTO else self
        variant = chosen_variant()
        if variant == TORCH and self in (Precision.BFLOAT16, Precision.INT8):
            raise SetupError(f"--precision {self} needs the native kernels; see `triptych doctor`")
        if self is not Precision.AUTO:
            return self
        if variant != TORCH and open_library(library_path(FOLDER, variant)).tp_bfloat16_pays():
            return Precision.BFLOAT16
        return Precision.FLOAT32
