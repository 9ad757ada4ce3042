"""A checkpoint's config as its transformers class reads it, with defaults and current key names."""

from pathlib import Path
from typing import Any

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.inquiry import ask_about_config, one_line

OUTER_KEYS = ("model_type", "architectures", "vision_config", "quantization_config")
# Tensors that some architectures have and others lack. A native family loads those that it finds.
OPTIONAL_ENDINGS = (".bias", ".q_norm.weight", ".k_norm.weight")


def full_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(_description(checkpoint)["config"])


def optional_tensors(checkpoint: Checkpoint) -> list[str]:
    """Names the biases and QK norms that transformers' class has for this config."""
    return list(_description(checkpoint)["optional_tensors"])


def _description(checkpoint: Checkpoint) -> Any:
    return ask_about_config(_describe, 2, checkpoint)


def auto_config(folder: Path) -> Any:
    """Returns transformers' own config object. A checkpoint's code is never run."""
    import transformers

    saved = Checkpoint(folder).config
    if (kind := saved.get("model_type")) not in transformers.CONFIG_MAPPING:
        cause = f"transformers {transformers.__version__} has no architecture {kind!r}"
        own_code = ", and a checkpoint's own code is never run" if "auto_map" in saved else ""
        raise SetupError(cause + own_code)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if (
            "text_config" not in saved
            and {"text_config", "num_hidden_layers"} <= vars(config).keys()
        ):
            # The decoder's keys were saved at the top, as GLM-4.1V's are, and have been left there.
            text = {key: value for key, value in saved.items() if key not in OUTER_KEYS}
            config = type(config).from_dict(saved | {"text_config": text})
        return config
    except Exception as error:  # Its validators share no base class.
        raise SetupError(f"transformers refuses this {kind} config: {one_line(error)}") from None


def _describe(folder: Path) -> dict[str, Any]:
    config = auto_config(folder)
    values = dict(config.to_dict())  # Before a model is built, which changes its config.
    names = [name for name in _parameter_names(config) if name.endswith(OPTIONAL_ENDINGS)]
    return {"config": values, "optional_tensors": names}


def _parameter_names(config: Any) -> list[str]:
    import torch
    import transformers

    try:
        kind = getattr(transformers, config.architectures[0])
        with torch.device("meta"):
            return [name for name, _ in kind(config).named_parameters()]
    except Exception:  # The config names no class that builds. Its family decides what that means.
        return []
