"""The rows of the table, by the names that `--only` takes."""

from dataclasses import dataclass

from benchmarks.breadth import models
from benchmarks.breadth.checkpoints import HubModel, RandomModel
from benchmarks.breadth.workloads import FIGURES, Job
from support import packing
from support.checkpoint_writer import merged

GROUP = 128
ENCODING = ("one", "sixteen")
ONE_STREAM = ("prefill", "one")


@dataclass(frozen=True)
class Row:
    title: str
    model: RandomModel | HubModel
    job: Job
    plain: str = ""  # The row with the same model, unpacked and with nothing added.

    @property
    def is_packed(self):
        return bool(getattr(self.model, "quantization", None))


def _chat(title, architecture, medium="image", figures=FIGURES):
    job = Job(figures=figures, medium=medium, marker=architecture.markers[medium])
    return Row(title, RandomModel(architecture), job)


def _packed(title, form):
    return Row(title, RandomModel(models.TINYLLAMA, quantization=form), Job(), plain="llama")


def _gptq(bits, **options):
    form = {"quant_method": "gptq", "bits": bits, "group_size": GROUP}
    return form | {"sym": True, "desc_act": False} | options


def _compressed(name, weights=None, activations=None):
    """Returns one of the tests' forms, with a published group size or with packed activations."""
    group = {"weights": {"symmetric": True, "dynamic": False} | (weights or {})}
    if activations:
        by_token = {"num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}
        group["input_activations"] = by_token | {"type": activations}
    return merged(packing.FORMS[name], {"config_groups": {"0": group}})


def _embedder(title, architecture, pooling):
    return Row(title, RandomModel(architecture, pooling=pooling), Job("embed", ENCODING))


_LLAMA = RandomModel(models.TINYLLAMA, has_adapter=True)
_QWEN3 = RandomModel(models.QWEN3, has_whole_tokenizer=True)
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}

ROWS = {
    "llama": Row("TinyLlama-1.1B", _LLAMA, Job()),
    "qwen3": Row("Qwen3-0.6B", _QWEN3, Job()),
    "smolvlm": _chat("SmolVLM-256M", models.SMOLVLM),
    "gemma3": _chat("Gemma 3 4B", models.GEMMA3),
    "gemma4": _chat("Gemma 4 E2B", models.GEMMA4),
    "gemma4_audio": _chat("Gemma 4 E2B, sound", models.GEMMA4, "audio", ("tower",)),
    "gemma4_moe": _chat("Gemma 4 26B-A4B", models.GEMMA4_MOE),
    "mistral3": _chat("Mistral Small 3.1", models.MISTRAL3),
    "qwen2_vl": _chat("Qwen2-VL-2B", models.QWEN2_VL),
    "qwen2_5_vl": _chat("Qwen2.5-VL-3B", models.QWEN2_5_VL),
    "qwen3_vl": _chat("Qwen3-VL-4B", models.QWEN3_VL),
    "qwen3_vl_moe": _chat("Qwen3-VL-30B-A3B", models.QWEN3_VL_MOE),
    "qwen3_5": _chat("Qwen3.5-0.8B", models.QWEN3_5),
    "qwen3_5_moe": _chat("Qwen3.5-35B-A3B", models.QWEN3_5_MOE),
    "qwen2_audio": _chat("Qwen2-Audio-7B", models.QWEN2_AUDIO, "audio"),
    "llava": _chat("LLaVA-1.5-7B", models.LLAVA),
    "llava_next": _chat("LLaVA-NeXT, Mistral-7B", models.LLAVA_NEXT),
    "mllama": _chat("Llama 3.2 11B Vision", models.MLLAMA),
    "windows": Row(
        "Gemma 3 270M, 4,096 tokens",
        RandomModel(models.GEMMA3_270M),
        Job(figures=ONE_STREAM, prompt_tokens=4096),
    ),
    "long": Row(
        "SmolLM2-135M, 32,000 tokens",
        RandomModel(models.SMOLLM2),
        Job(figures=ONE_STREAM, prompt_tokens=32_000, repeats_prefill=False),
    ),
    "tier": Row("Qwen3-0.6B, transformers tier", _QWEN3, Job(model_impl="transformers"), "qwen3"),
    "grammar": Row(
        "Qwen3-0.6B, JSON schema", _QWEN3, Job(figures=ENCODING, has_grammar=True), "qwen3"
    ),
    "adapter": Row("TinyLlama, adapter of rank 16", _LLAMA, Job(has_adapter=True), "llama"),
    "gptq4": _packed("GPTQ, 4 bits", _gptq(4)),
    "gptq4_reordered": _packed("GPTQ, 4 bits, activation order", _gptq(4, desc_act=True)),
    "gptq8": _packed("GPTQ, 8 bits", _gptq(8)),
    "awq": _packed("AWQ", packing.FORMS["awq"] | {"group_size": GROUP, "zero_point": True}),
    "fp8": _packed("FP8, by block", _FP8 | {"weight_block_size": [GROUP, GROUP]}),
    "modelopt": _packed("ModelOpt FP8, by tensor", _MODELOPT),
    "w4a16": _packed("compressed-tensors W4A16", _compressed("w4a16", {"group_size": GROUP})),
    "w8a8": _packed("compressed-tensors W8A8", _compressed("w8a8", activations="int")),
    "fp8_channel": _packed(
        "compressed-tensors FP8", _compressed("float channel", activations="float")
    ),
    "whisper": Row("whisper-tiny", HubModel("openai/whisper-tiny"), Job("transcribe")),
    "minilm": Row(
        "all-MiniLM-L6-v2",
        HubModel("sentence-transformers/all-MiniLM-L6-v2"),
        Job("embed", ENCODING),
    ),
    "mpnet": _embedder("MPNet base", models.MPNET, "mean_tokens"),
    "xlm_roberta": _embedder("XLM-RoBERTa base", models.XLM_ROBERTA, "mean_tokens"),
    "qwen3_embedding": _embedder("Qwen3-Embedding-0.6B", models.QWEN3_EMBEDDING, "lasttoken"),
    "rerank": Row(
        "ms-marco-MiniLM-L6-v2",
        HubModel("cross-encoder/ms-marco-MiniLM-L6-v2"),
        Job("rerank", ENCODING),
    ),
    "siglip": Row(
        "SigLIP base, pictures",
        HubModel("google/siglip-base-patch16-224"),
        Job("pictures", ENCODING),
    ),
}
