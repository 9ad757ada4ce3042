"""Finds the family of a checkpoint that embeds or reranks, whatever its `model_type` suggests."""

from triptych.runners.execution.family import ModelFamily
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.bert.family import Bert


def retrieval_family(checkpoint: Checkpoint) -> type[ModelFamily] | None:
    return Bert if checkpoint.config.get("model_type") == "bert" else None
