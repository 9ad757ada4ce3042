"""The model families, by the `model_type` in a checkpoint's config."""

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.errors import SetupError
from triptych.runners.models.family import Family, Generator
from triptych.runners.models.idefics3 import Idefics3

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llama": Generator,
    "mistral": Generator,
    "qwen2": Generator,
    "qwen3": Generator,
}


def family_of(checkpoint: Checkpoint) -> Family:
    kind = checkpoint.config.get("model_type")
    if kind not in FAMILIES:
        raise SetupError(f"the architecture {kind!r} is not supported; use {', '.join(FAMILIES)}")
    if "quantization_config" in checkpoint.config:
        raise SetupError("quantised checkpoints are not supported")
    return FAMILIES[kind](checkpoint)


def open_model(model: str) -> Family:
    """Takes a hub name or a folder. An unsupported model is refused before its weights download."""
    return family_of(Checkpoint.open(model, check=family_of))
