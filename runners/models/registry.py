"""The model families, by the `model_type` in a checkpoint's config."""

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.idefics3.family import Idefics3
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.llava.family import Llava, LlavaNext
from triptych.runners.models.mllama.family import Mllama
from triptych.runners.models.qwen_vl.family import Qwen3Vl, Qwen25Vl, Qwen35
from triptych.runners.models.retrieval import retrieval_family
from triptych.runners.models.whisper.family import Whisper

FAMILIES: dict[str, type[ModelFamily]] = {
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
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "qwen3_moe": Llama,
}


def create_family(checkpoint: Checkpoint) -> ModelFamily:
    kind = checkpoint.config.get("model_type")
    if not (family := retrieval_family(checkpoint) or FAMILIES.get(str(kind))):
        raise SetupError(f"the architecture {kind!r} is not supported; use {', '.join(FAMILIES)}")
    try:
        return family(checkpoint)
    except KeyError as error:
        raise SetupError(f"the config of this {kind} checkpoint lacks {error}") from None


def open_model(model: str) -> ModelFamily:
    """Opens a hub model or a folder. An unsupported one is refused before its weights download."""
    return create_family(Checkpoint.open(model, check=create_family))
