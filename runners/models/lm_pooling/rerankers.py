"""Language models that score a query and a document at the last position of one prompt."""

from dataclasses import replace

from triptych.runners.execution.family import VLLM_TIER, DecoderFamily, ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.task import Task
from triptych.runners.layers.decoder_config import DecoderConfig, PoolingHead
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.pooling.config import module_kinds
from triptych.runners.models.pooling.family import refuse_own_code


class DecoderClassifier(Llama):
    """A Llama-like decoder with one logit in place of its LM head, as in Qwen3-Reranker-seq-cls."""

    tasks = (Task.RERANK,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        refuse_own_code(checkpoint)
        super().__init__(checkpoint)
        if (labels := len(self.config["id2label"])) != 1:
            raise SetupError(f"a cross-encoder has one label, and this classifier has {labels}")

    def read_decoder_config(self) -> DecoderConfig:
        return replace(super().read_decoder_config(), pooling_head=PoolingHead(1, "score"))


def add_reranking(family: ModelFamily) -> None:
    """Lets a model that generates rerank too, if sentence-transformers' LogitScore module names the
    tokens whose logits make its score, as in Qwen3-Reranker and Qwen3-VL-Reranker."""
    checkpoint = family.checkpoint
    if not isinstance(family, DecoderFamily) or family.tier == VLLM_TIER:
        return
    if Task.GENERATE not in family.tasks or module_kinds(checkpoint)[1:] != ["LogitScore"]:
        return
    saved = checkpoint.read_json("1_LogitScore/config.json")
    tokens = [saved.get("true_token_id")]
    if saved.get("false_token_id") is not None:
        tokens.append(saved["false_token_id"])
    valid = [id_ for id_ in tokens if isinstance(id_, int) and 0 <= id_ < family.decoder.vocab_size]
    if valid == tokens:
        family.score_tokens = tuple(valid)
        family.tasks = (*family.tasks, Task.RERANK)
