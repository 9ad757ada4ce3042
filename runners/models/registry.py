"""The model families, by the `model_type` in a checkpoint's config."""

from functools import partial

from triptych.runners.execution.family import VLLM_TIER, ModelFamily
from triptych.runners.interface.errors import SetupError, UnsupportedVariantError
from triptych.runners.interface.task import Task
from triptych.runners.loading.checkpoint import Checkpoint, WeightsSummary, small_files_folder
from triptych.runners.models.gemma.family import Gemma3, Gemma3Text, Gemma4, Gemma4Text
from triptych.runners.models.idefics3.family import Idefics3
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.llava.family import Llava, LlavaNext
from triptych.runners.models.lm_pooling.rerankers import add_reranking
from triptych.runners.models.missing_tensors import check_tensors
from triptych.runners.models.mistral3.family import Mistral3
from triptych.runners.models.mllama.family import Mllama
from triptych.runners.models.qwen2_audio.family import Qwen2Audio
from triptych.runners.models.qwen_vl.family import Qwen2Vl, Qwen3Vl, Qwen25Vl, Qwen35
from triptych.runners.models.retrieval import retrieval_family
from triptych.runners.models.transformers_tier.family import TransformersModel
from triptych.runners.models.vllm_tier.choice import vllm_family
from triptych.runners.models.whisper.family import Whisper

FAMILIES: dict[str, type[ModelFamily]] = {
    "gemma3": Gemma3,
    "gemma3_text": Gemma3Text,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4Text,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "llava_next": LlavaNext,
    "mllama": Mllama,
    "mistral3": Mistral3,
    "qwen2_audio": Qwen2Audio,
    "qwen2_vl": Qwen2Vl,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "whisper": Whisper,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "qwen3_moe": Llama,
}


def create_family(checkpoint: Checkpoint, model_impl: str = "auto") -> ModelFamily:
    """What no native family takes goes to the transformers tier. So does all, if that is the
    `model_impl`. VLLM_TIER opens the model for an LM that vLLM runs."""
    family = _choose_family(checkpoint, model_impl)
    check_tensors(family)
    add_reranking(family)
    return family


def _choose_family(checkpoint: Checkpoint, model_impl: str) -> ModelFamily:
    kind = checkpoint.config.get("model_type")
    native = retrieval_family(checkpoint) or FAMILIES.get(str(kind))
    generates = not native or Task.GENERATE in native.tasks
    if model_impl == TransformersModel.tier and not generates:
        raise SetupError(f"model_impl is transformers, which only generates; this {kind} does not")
    if model_impl == VLLM_TIER:
        return vllm_family(checkpoint, native)
    if not native or model_impl == TransformersModel.tier:
        return TransformersModel(checkpoint)
    try:
        return native(checkpoint)
    except KeyError as error:
        raise SetupError(f"the config of this {kind} checkpoint lacks {error}") from None
    except UnsupportedVariantError as error:
        if not generates:
            raise
        try:
            return TransformersModel(checkpoint)
        except SetupError as second:
            raise SetupError(f"{error}, and {second}") from None


def open_model(
    model: str, model_impl: str = "auto", summary: WeightsSummary | None = None
) -> ModelFamily:
    """Opens a hub model or a folder. An unsupported one is refused before its weights download.

    With a `summary` of the weights, they are neither downloaded nor read.
    """
    create = partial(create_family, model_impl=model_impl)
    if summary:
        return create(Checkpoint(small_files_folder(model), summary))
    return create(Checkpoint.open(model, check=create))


def open_for_encoder(model: str, model_impl: str, summary: WeightsSummary | None) -> ModelFamily:
    """Opens a model for its encoder alone. Given the digests of a hub model's files, it downloads
    only those that the encoder reads."""
    if not summary or not summary.file_digests:
        return open_model(model, model_impl)
    family = open_model(model, model_impl, summary)
    family.checkpoint.fetch_part(model, encoder_weight_names(family))
    return family


def encoder_weight_names(family: ModelFamily) -> list[str]:
    """The files of weights that an encoder reads. An LM reads `checkpoint.weight_names()`."""
    files = family.checkpoint.files_of_tensors()
    prefixes = family.encoder_prefixes
    own = {file for tensor, file in files.items() if family.rename(tensor).startswith(prefixes)}
    if not own or family.tier == TransformersModel.tier:  # transformers opens every file.
        return family.checkpoint.weight_names()
    return sorted(own)
