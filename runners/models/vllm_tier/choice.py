"""Chooses the family of a model whose LM vLLM runs, or says why vLLM cannot serve the model."""

import re
from typing import Any

from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.interface.errors import SetupError, UnsupportedVariantError
from triptych.runners.interface.media import Modality
from triptych.runners.interface.task import Task
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.qwen_vl.family import Qwen25Vl
from triptych.runners.models.vllm_tier.family import VllmTextModel

# The model types whose embeddings mean the same to vLLM's model as to ours.
MEDIA_TYPES = (
    "gemma3",
    "gemma4",
    "idefics3",
    "llava",
    "llava_next",
    "mistral3",
    "qwen2_5_vl",
    "qwen2_audio",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
)
CROSS_ATTENTION_TYPES = ("mllama", "whisper")
# A key of a config that describes a tower, such as `vision_config` or `mm_vision_tower`.
TOWER_KEY = re.compile(r"(vision|visual|audio|speech|img)\w*_(config|tower|processor)$|^visual$")
# Tensors that only a quantised module has, in the formats that vLLM reads.
PACKED_TENSOR = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|absmax|SCB)$")


def vllm_family(checkpoint: Checkpoint, native: type[ModelFamily] | None) -> DecoderFamily:
    """`native` is the checkpoint's family on our own engine, if it has one. Raises SetupError."""
    config = checkpoint.config
    kind = config.get("model_type")
    if not isinstance(kind, str):
        raise SetupError("the checkpoint's config has no model_type")
    if native and not issubclass(native, DecoderFamily):
        raise _refusal(kind, "it only embeds, so it has no LM for vllm to run")
    if native and {Task.EMBED, Task.RERANK}.intersection(native.tasks):
        raise _refusal(kind, "it embeds or reranks, which only the native engine does")
    if kind in CROSS_ATTENTION_TYPES or config.get("is_encoder_decoder"):
        raise _refusal(kind, "vLLM cannot be given embeddings for cross-attention")
    if kind in MEDIA_TYPES:
        assert native and issubclass(native, Llama)
        return _with_our_tower(checkpoint, native, kind)
    if has_tower(config) or (native and native.encoder_prefixes):
        raise _refusal(
            kind, f"vLLM takes our encoders' embeddings only for {', '.join(MEDIA_TYPES)}"
        )
    return VllmTextModel(checkpoint)


def check_cpu_build(family: DecoderFamily, precision: str) -> None:
    """Refuses what vLLM's CPU build would start with, and then answer wrongly or fail on."""
    kind = family.model_type
    if family.decoder.bidirectional_tokens:
        cause = "its pictures attend both ways, which vLLM's CPU attention ignores"
        raise SetupError(f"vLLM serves this {kind} only on a GPU: {cause}")
    if "linear_key_head_dim" in family.text_config and precision != "bfloat16":
        cause = "its gated delta kernel has no other type"
        raise SetupError(f"on a CPU, vLLM serves this {kind} only in bfloat16: {cause}")


def _refusal(kind: str, cause: str) -> SetupError:
    return SetupError(f"the vllm engine cannot serve this {kind:.100}: {cause}")


def _with_our_tower(checkpoint: Checkpoint, native: type[Llama], kind: str) -> DecoderFamily:
    try:
        family = native(checkpoint, on_vllm=True)
    except KeyError as error:
        raise _refusal(kind, f"its config lacks {error}") from None
    except UnsupportedVariantError as error:
        raise _refusal(kind, f"it needs a native tower, and {error}") from None
    if not family.quantization.is_readable:
        for name in filter(PACKED_TENSOR.search, checkpoint.tensor_names()):
            if family.rename(name).startswith(family.encoder_prefixes):
                cause = f"our encoders cannot read {family.quantization.name}"
                raise _refusal(kind, f"{cause}, and its tower is quantised too ({name})")
    if isinstance(family, Qwen25Vl):
        _check_mrope(family)
    if tokens := family.decoder.bidirectional_tokens:
        if tokens > (family.text_config.get("sliding_window") or tokens):
            raise _refusal(kind, "vLLM attends causally in a picture longer than the window")
        if family.processor and Modality.AUDIO in family.processor.markers:
            raise _refusal(kind, "its sound would attend both ways, as its pictures do")
    return family


def _check_mrope(family: Qwen25Vl) -> None:
    """transformers has these in its code. Without them, vLLM would rotate in another way."""
    text = family.text_config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if "mrope_section" not in rope:
        raise _refusal(family.model_type, "its config's RoPE parameters lack mrope_section")
    if bool(rope.get("mrope_interleaved")) != family.interleaved:
        needed = f"mrope_interleaved: {str(family.interleaved).lower()}"
        raise _refusal(family.model_type, f"its config's RoPE parameters lack {needed}")


def has_tower(config: dict[str, Any]) -> bool:
    """Whether a config, or one within it, describes a tower for pictures or sound."""
    for key, value in config.items():
        if value and TOWER_KEY.search(key):
            return True
        if key.endswith("_config") and isinstance(value, dict) and has_tower(value):
            return True
    return False
