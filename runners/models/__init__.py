"""The model families, by the `model_type` in a checkpoint's config."""

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.errors import SetupError
from triptych.runners.models.bert import Bert
from triptych.runners.models.family import Family, Generator
from triptych.runners.models.idefics3 import Idefics3
from triptych.runners.models.llava import Llava, LlavaNext
from triptych.runners.models.mllama import Mllama
from triptych.runners.models.qwen_vl import Qwen3Vl, Qwen25Vl, Qwen35
from triptych.runners.models.whisper import Whisper

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "llava_next": LlavaNext,
    "mllama": Mllama,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "qwen3_5": Qwen35,
    "whisper": Whisper,
    "llama": Generator,
    "mistral": Generator,
    "qwen2": Generator,
    "qwen3": Generator,
    "qwen3_moe": Generator,
}


def family_of(checkpoint: Checkpoint) -> Family:
    kind = checkpoint.config.get("model_type")
    if kind not in FAMILIES:
        raise SetupError(f"the architecture {kind!r} is not supported; use {', '.join(FAMILIES)}")
    try:
        return FAMILIES[kind](checkpoint)
    except KeyError as error:
        raise SetupError(f"the config of this {kind} checkpoint lacks {error}") from None


def open_model(model: str) -> Family:
    """Takes a hub name or a folder. An unsupported model is refused before its weights download."""
    return family_of(Checkpoint.open(model, check=family_of))
