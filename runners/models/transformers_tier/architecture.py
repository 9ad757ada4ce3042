"""What transformers' classes say of a model, from its config alone and with no weights."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.inquiry import one_line
from triptych.runners.loading.model_config import auto_config

if TYPE_CHECKING:
    from torch import nn

LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Keys of a config that show what the tier lacks.
REFUSED_KEYS = {
    "is_encoder_decoder": "it is an encoder-decoder",
    "add_cross_attention": "it has cross-attention",
    "cross_attention_layers": "it has cross-attention",
    "use_bidirectional_attention": "some of its tokens attend to later ones",
    "deepstack_visual_indexes": "its tower feeds several of its layers",
}


def refusal(config: Any, cause: str) -> SetupError:
    return SetupError(f"the transformers tier cannot serve this {config.model_type}: {cause}")


def model_class(config: Any) -> tuple[Any, bool]:
    """Returns the class that generates from this config, and whether it takes pictures."""
    import transformers

    for mapping, sees in (
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, True),
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, False),
    ):
        if type(config) in mapping:
            return mapping[type(config)], sees
    raise refusal(config, "it is neither a decoder nor a vision-language model")


def tower_names(model: Any) -> list[str]:
    """Names the modules beside a vision-language model's decoder and LM head."""
    kept = {id(model.get_decoder()), id(model.get_output_embeddings())}

    def beside(module: nn.Module, prefix: str) -> list[str]:
        names = []
        for name, child in module.named_children():
            if not kept.intersection(map(id, child.modules())):
                names.append(prefix + name)
            elif id(child) not in kept:
                names += beside(child, f"{prefix}{name}.")
        return names

    return beside(model, "")


def describe(folder: Path) -> dict[str, Any]:
    """Raises SetupError for what the config shows that the tier cannot serve."""
    import torch

    config = auto_config(folder)
    kind, sees = model_class(config)
    text = config.get_text_config()
    _check_config(config, kind)
    try:
        with torch.device("meta"):
            model = kind(config)
        head = model.get_output_embeddings()
        sizes = {
            "hidden": head.in_features,
            "vocab_size": head.out_features,
            "layers": text.num_hidden_layers,
            "heads": text.num_attention_heads,
            "kv_heads": getattr(text, "num_key_value_heads", None) or text.num_attention_heads,
            "head_dim": getattr(text, "head_dim", None)
            or text.hidden_size // text.num_attention_heads,
            "max_positions": _max_positions(text),
        }
    except Exception as error:
        raise refusal(config, one_line(error)) from None
    if not type(model.get_decoder())._can_set_attn_implementation():
        raise refusal(config, "its attention does not go through AttentionInterface")
    if sees and getattr(config, "image_token_id", None) is None:
        raise refusal(config, "its config names no token that stands for a picture")
    return {
        "sizes": sizes,
        "width": model.get_input_embeddings().weight.shape[1],
        "towers": tower_names(model) if sees else [],
        "placeholder": config.image_token_id if sees else None,
        "has_mrope": hasattr(model.base_model, "get_rope_index"),
    }


def _check_config(config: Any, kind: Any) -> None:
    text = config.get_text_config()
    for part in filter(None, (config, text, getattr(config, "vision_config", None))):
        for key, cause in REFUSED_KEYS.items():
            if getattr(part, key, None):
                raise refusal(config, cause)
    if not (saved := (config.architectures or [kind.__name__])[0]).endswith(GENERATING):
        raise refusal(config, f"it was saved as {saved}, which does not generate")
    for layer_type in set(getattr(text, "layer_types", None) or ()).difference(LAYER_TYPES):
        raise refusal(config, f"it has layers of the type {layer_type}")
    if getattr(kind, "_is_stateful", False):
        raise refusal(config, "it has recurrent state")


def _max_positions(text: Any) -> int:
    """Some kinds of RoPE change with a sequence's length, which would spoil the KV that is cached.
    They are served up to the length at which that starts."""
    rope = getattr(text, "rope_parameters", None) or {}
    limits = [text.max_position_embeddings]
    for own in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if own.get("rope_type") == "longrope":
            limits.append(own["original_max_position_embeddings"])
    return int(min(limits))
