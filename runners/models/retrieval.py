"""Finds the family of a checkpoint that embeds or reranks, whatever its `model_type` suggests."""

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.bert.config import MODEL_TYPES as ENCODERS
from triptych.runners.models.bert.family import BertEmbedder, CrossEncoder
from triptych.runners.models.decoder_embedder.family import MODEL_TYPES as DECODERS
from triptych.runners.models.decoder_embedder.family import DecoderEmbedder
from triptych.runners.models.dual_encoder.family import FAMILIES as DUAL_ENCODERS
from triptych.runners.models.lm_pooling.embedders import Qwen3VlEmbedder, late_interaction_family
from triptych.runners.models.lm_pooling.rerankers import DecoderClassifier
from triptych.runners.models.pooling.config import module_kinds


def retrieval_family(checkpoint: Checkpoint) -> type[ModelFamily] | None:
    """Returns None for a model that generates.

    Raises SetupError for an embedder or a classifier of another architecture, which would
    otherwise be taken for a chat model.
    """
    kind = checkpoint.config.get("model_type")
    if kind in DUAL_ENCODERS:
        return DUAL_ENCODERS[kind]
    if late_interaction := late_interaction_family(checkpoint):
        return late_interaction
    modules = module_kinds(checkpoint)
    classes = checkpoint.config.get("architectures") or ()
    classifies = any(name.endswith("ForSequenceClassification") for name in classes)
    if classifies and "Pooling" not in modules:
        if kind in ENCODERS:
            return CrossEncoder
        if kind in DECODERS:
            return DecoderClassifier
        known = ", ".join(ENCODERS + DECODERS)
        raise SetupError(f"a {kind} cross-encoder is not supported; use {known}")
    if kind in ENCODERS:
        return BertEmbedder
    if not modules or "LogitScore" in modules:  # That module only reads an LM's next token.
        return None
    if kind in DECODERS:
        return DecoderEmbedder
    if kind == "qwen3_vl":
        return Qwen3VlEmbedder
    raise SetupError(f"a {kind} embedder is not supported; use {', '.join(ENCODERS + DECODERS)}")
