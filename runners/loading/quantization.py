"""What a checkpoint's `quantization_config` says. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from triptych.runners.interface.errors import SetupError


@dataclass(frozen=True)
class QuantizationConfig:
    """How a checkpoint's weights are quantized. The defaults mean that they are not."""

    bits: int = 0  # For GPTQ.
    group_size: int = -1
    zero_offset: int = 1  # GPTQ's first format stores each zero point less one.
    block: tuple[int, int] = (0, 0)  # For FP8: the outputs and inputs that share a scale.

    @classmethod
    def read(cls, config: dict[str, Any]) -> "QuantizationConfig":
        if (saved := config.get("quantization_config")) is None:
            return cls()
        method, block = saved.get("quant_method"), saved.get("weight_block_size")
        form = saved.get("checkpoint_format") or saved.get("format") or "gptq"
        is_gptq = method == "gptq" and form in ("gptq", "gptq_v2")
        if is_gptq and saved.get("bits") in (4, 8) and not saved.get("dynamic"):
            return cls(saved["bits"], saved.get("group_size", -1), int(form == "gptq"))
        if method == "fp8" and block and saved.get("fmt", "e4m3") == "e4m3":
            return cls(block=tuple(block))
        known = ("quant_method", "bits", "checkpoint_format", "fmt", "weight_block_size", "dynamic")
        raise SetupError(
            "only GPTQ of 4 or 8 bits and block-scaled FP8 are supported, not this quantised "
            f"checkpoint: { ({key: saved[key] for key in known if key in saved})!s:.200}"
        )
