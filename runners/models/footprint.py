"""Estimates a model's memory from its config alone. Values that are not packed take 16 bits."""

import math
from dataclasses import dataclass
from typing import Any

from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.loading.checkpoint import WEIGHT_INDEX, Checkpoint
from triptych.runners.loading.model_config import auto_config

VALUE_BYTES = 2
STATE_BYTES = 4  # Recurrent state is always in float32.
GENERATING = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")


@dataclass(frozen=True)
class WeightBytes:
    encoder: int
    lm: int


@dataclass(frozen=True)
class Parameter:
    name: str
    values: int
    size: float  # In bytes.
    in_encoder: bool


def weight_bytes(family: ModelFamily) -> WeightBytes:
    parameters = list_parameters(family)
    return WeightBytes(
        encoder=int(sum(each.size for each in parameters if each.in_encoder)),
        lm=int(sum(each.size for each in parameters if not each.in_encoder)),
    )


def list_parameters(family: ModelFamily) -> list[Parameter]:
    """Lists the parameters of transformers' own model, built with no memory behind it."""
    import torch
    import transformers

    config = auto_config(family.checkpoint.folder)
    uses = GENERATING if isinstance(family, DecoderFamily) else ()
    mappings = [
        *(getattr(transformers, f"MODEL_FOR_{use}_MAPPING") for use in uses),
        transformers.MODEL_MAPPING,
        transformers.MODEL_FOR_PRETRAINING_MAPPING,  # Only this has ColQwen2.
    ]
    with torch.device("meta"):
        model = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)(
            config
        )
    parameters = []
    # An LM head that is tied to the embeddings is packed into a copy of its own.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        module = name.removesuffix(".weight")
        packable = parameter.ndim == 2 or (parameter.ndim == 3 and ".experts." in name)
        bits = packable and family.quantization.bits_for(module)
        size = parameter.numel() * (bits / 8 if bits else VALUE_BYTES)
        has_prefix = family.rename(name).startswith(family.encoder_prefixes)
        in_encoder = has_prefix or not isinstance(family, DecoderFamily)
        parameters.append(Parameter(name, parameter.numel(), size, in_encoder))
    return parameters


def loaded_bytes(family: ModelFamily, scale: int = 1) -> WeightBytes:
    """Estimates the loaded weights of any model, and gives 0 if nothing tells their size.

    `scale` is 2 in float32. The checkpoint's size bounds the count, which is too high for a tied
    head, and a guess for a packed format that only vLLM reads.
    """
    stored = _stored_bytes(family.checkpoint)
    try:
        counted = weight_bytes(family)
    except Exception:  # transformers cannot build every architecture that vLLM has.
        counted = WeightBytes(0, stored)
    lm = counted.lm
    if stored:
        lm = min(lm, max(0, stored - counted.encoder))
    return WeightBytes(scale * counted.encoder, lm if family.quantization.name else scale * lm)


def _stored_bytes(checkpoint: Checkpoint) -> int:
    """The size of the weights' files, or else the size that their index states, or else 0."""
    if checkpoint.has_weights():
        return sum(path.stat().st_size for path in checkpoint.weight_files())
    stated = (checkpoint.read_json(WEIGHT_INDEX).get("metadata") or {}).get("total_size")
    return int(stated) if isinstance(stated, int | float) else 0


def sequence_bytes(family: DecoderFamily, tokens: int) -> int:
    """Counts the KV and the recurrent state that one sequence holds, without any for its media."""
    config = family.decoder
    text = family.text_config
    own: dict[int, Any] = {int(i): sizes for i, sizes in text.get("per_layer_config", {}).items()}
    slides = config.window or (family.tier != "native" and text.get("sliding_window"))
    kinds = (
        text.get("layer_types")
        or ["sliding_attention" if slides else "full_attention"] * config.layers
    )
    windows = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    total = 0
    for index, kind in enumerate(kinds[: config.layers - text.get("num_kv_shared_layers", 0)]):
        if kind == "linear_attention":
            sizes = (
                text[f"linear_{size}"]
                for size in ("num_value_heads", "key_head_dim", "value_head_dim")
            )
            total += math.prod(sizes) * STATE_BYTES
        elif index not in text.get("cross_attention_layers", ()):
            layer = own.get(index, {})
            head_dim = layer.get("head_dim") or text.get("qk_head_dim") or config.head_dim
            kept = min(tokens, text.get(windows.get(kind, "")) or tokens)
            total += (
                2
                * kept
                * layer.get("num_key_value_heads", config.kv_heads)
                * head_dim
                * VALUE_BYTES
            )
    return total
