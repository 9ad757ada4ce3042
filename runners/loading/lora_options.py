"""The options of PEFT's LoraConfig with which an adapter computes here as it does in PEFT."""

from collections.abc import Mapping
from typing import Any

from triptych.runners.interface.errors import SetupError

# These may have any value. Every other option must be off, so that a new one is refused.
KNOWN_OPTIONS = {
    # lora.py applies these.
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora"),
    # The saved tensors show what these did, and lora.py refuses any but a linear module's A and B.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "bias", "modules_to_save", "ensure_weight_tying"),
    # These only describe the adapter or its training. PEFT ignores the last for linear modules.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out"),
    # Each of these does nothing unless another option, which is checked, turns it on.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config"),
    *("astra_config", "lora_ga_config"),
}
# The values of init_lora_weights that leave the base weights alone. PiSSA, OLoRA, CorDA, LoftQ and
# the like change them, so their adapters fit other weights than the checkpoint's.
PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def check_lora_options(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise SetupError(f"only LoRA adapters are supported, not {kind!r:.40}")
    for option, value in config.items():
        if option == "init_lora_weights":
            _check_initialization(value)
        elif value and option not in KNOWN_OPTIONS:
            raise SetupError(f"an adapter with {option:.80} is not supported")


def _check_initialization(value: object) -> None:
    if (value.lower() if isinstance(value, str) else value) not in PLAIN_INITIALIZATIONS:
        raise SetupError(
            f"an adapter with init_lora_weights={value!r:.40} is not supported, since it may need "
            "changed base weights; merge it into the model, or have PEFT save it as plain LoRA "
            "(path_initial_model_for_weight_conversion)"
        )
