"""Refuses a checkpoint that would load without one of its tensors, and then answer wrongly.

Any other missing tensor fails as the weights load.
"""

from triptych.runners.execution.family import VLLM_TIER, DecoderFamily, ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.model_config import optional_tensors

TIED = "tie_word_embeddings"
# What checkpoints call the LM head. transformers renames the others as it loads them.
HEAD_NAMES = {"lm_head", "embed_out", "head", "output", "output_layer", "unembed"}


def check_tensors(family: ModelFamily) -> None:
    """Raises SetupError. It checks nothing if neither the weights nor their index are here."""
    saved = family.checkpoint.tensor_names()
    names = {family.rename(name) for name in saved if ".experts." not in name}
    if not names:
        return
    modules = {name.rpartition(".")[0] for name in names}
    if family.tier == VLLM_TIER:  # vLLM checks the LM's tensors itself.
        modules = {module for module in modules if module.startswith(family.encoder_prefixes)}
        if not modules:
            return
    elif _needs_lm_head(family) and not (_is_tied(family) or _has_head(family, modules)):
        cause = f"its config does not tie that to the embeddings ({TIED})"
        raise SetupError(f"the checkpoint has no tensor lm_head.weight, and {cause}")
    for name in map(family.rename, optional_tensors(family.checkpoint)):
        module = name.rpartition(".")[0]
        # A module that is absent altogether is unused, or saved under another name.
        is_used = module in modules or module.replace("_norm", "_proj") in modules
        if is_used and name not in names:
            raise SetupError(f"the checkpoint has no tensor {name}, which its config implies")


def _needs_lm_head(family: ModelFamily) -> bool:
    return isinstance(family, DecoderFamily) and not family.decoder.pooling_head


def _has_head(family: ModelFamily, modules: set[str]) -> bool:
    if family.tier == "native":
        return "lm_head" in modules
    return any(HEAD_NAMES.intersection(module.split(".")) for module in modules)


def _is_tied(family: ModelFamily) -> bool:
    """Whether the transformers that saved a checkpoint would have left its LM head out.

    Version 4 went by the decoder's config, and version 5 goes by the outer one. Version 5's reading
    alone will not do: it ties Mistral Small 3.1 and PaddleOCR-VL, which have heads of their own.
    """
    saved = family.checkpoint.config
    outer = saved.get(TIED)
    inner = (saved.get("text_config") or {}).get(TIED)
    is_from_version_4 = str(saved.get("transformers_version")).startswith("4.")
    if outer is None and inner is None:
        outer_default = family.config.get(TIED)
        inner_default = (family.config.get("text_config") or {}).get(TIED)
        goes_by_inner = outer_default is None or (is_from_version_4 and inner_default is not None)
        return bool(inner_default if goes_by_inner else outer_default)
    if outer is False and not is_from_version_4:
        # Some classes, such as LLaVA's, copy the decoder's value to the outer config.
        return bool(inner and family.config.get(TIED))
    return bool(outer or inner)
