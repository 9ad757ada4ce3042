"""Reads what sentence-transformers saves beside a model. Imports no torch."""

from dataclasses import dataclass

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint

MODEL_CONFIG = "config_sentence_transformers.json"
# The poolings, by the flags that older versions saved in place of `pooling_mode`.
POOLINGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
    "weightedmean_tokens": "weightedmean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
# These keys of sentence_bert_config.json change how the model or its tokenizer is called.
OVERRIDES = (
    *("config_args", "config_kwargs", "tokenizer_args", "tokenizer_name_or_path"),
    *("processor_kwargs", "processing_kwargs"),
)


def module_kinds(checkpoint: Checkpoint) -> list[str]:
    """Names the modules in modules.json. One from another package keeps its whole name."""
    try:
        paths = [str(module["type"]) for module in checkpoint.read_list("modules.json")]
    except (KeyError, TypeError):
        raise SetupError("each entry of modules.json must be an object with a type") from None
    return [p.rpartition(".")[2] if p.startswith("sentence_transformers.") else p for p in paths]


def read_prompts(checkpoint: Checkpoint) -> tuple[dict[str, str], str]:
    """Returns the checkpoint's prompts by name, and the text of its default one, if any."""
    model = checkpoint.read_json(MODEL_CONFIG)
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    default = model.get("default_prompt_name")
    if default and default not in prompts:
        raise SetupError(f"{MODEL_CONFIG} lacks its default prompt, {default!r}")
    return prompts, prompts.get(default or "", "")


@dataclass(frozen=True)
class TextConfig:
    """How a text is prepared for the model."""

    max_length: int
    lowercases: bool
    prompts: dict[str, str]  # Texts to put before an input, by name.
    default_prompt: str
    drops_punctuation: bool = False
    is_padded: bool = False  # Whether the model reads `max_length` tokens, padding included.

    @classmethod
    def read(cls, checkpoint: Checkpoint, positions: int) -> "TextConfig":
        module = checkpoint.read_json("sentence_bert_config.json")
        for key in filter(module.get, OVERRIDES):
            raise SetupError(f"a sentence_bert_config.json with {key} is not supported")
        if "message" in (module.get("modality_config") or {}):
            raise SetupError("a model that reads its texts as chat messages is not supported")
        by_tokenizer = checkpoint.read_json("tokenizer_config.json").get("model_max_length")
        stated = module.get("max_seq_length") or by_tokenizer or positions
        lowercases = bool(module.get("do_lower_case"))
        return cls(int(min(stated, positions)), lowercases, *read_prompts(checkpoint))


@dataclass(frozen=True)
class PoolingConfig:
    """How an embedder makes one vector of a text's hidden states."""

    mode: str
    normalizes: bool
    includes_prompt: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "PoolingConfig":
        if not (kinds := module_kinds(checkpoint)):
            checkpoint.report_missing("modules.json")
        elif kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
            needs = "an embedder needs Transformer, Pooling and perhaps Normalize"
            raise SetupError(f"{needs}; its modules.json has {', '.join(kinds)}")
        if not (saved := checkpoint.read_json("1_Pooling/config.json")):
            checkpoint.report_missing("1_Pooling/config.json")
        enabled = [key for key in saved if key.startswith("pooling_mode_") and saved[key]]
        flags = [key.removeprefix("pooling_mode_") for key in enabled]
        modes = saved.get("pooling_mode") or [POOLINGS.get(flag, flag) for flag in flags] or "mean"
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        if mode not in POOLINGS.values():
            raise SetupError(f"the pooling {mode!r} is not supported")
        return cls(mode, "Normalize" in kinds, saved.get("include_prompt", True))
