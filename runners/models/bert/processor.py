"""Packs texts into units for BERT, and reads its pooling from sentence-transformers' files."""

from collections.abc import Sequence

import numpy as np

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import EncoderSpec, UnitData
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.model_config import full_config

# The poolings, by their flags in the config of sentence-transformers.
POOLINGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}


class BertProcessor(EncoderSpec):
    """Packs texts into units, and knows how their embeddings are pooled.

    A unit is the texts' tokens as int32, with the bits of each text's first token inverted. Its
    embedding has a row for each text.
    """

    typical_shape = (16, 4)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = config = full_config(checkpoint)
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise SetupError("a BERT with relative positions is not supported")
        modules = checkpoint.read_list("modules.json")
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
            cause = f"its modules.json has {', '.join(kinds) or 'no modules'}"
            raise SetupError(f"a BERT needs Transformer, Pooling and perhaps Normalize; {cause}")
        saved = checkpoint.read_json("1_Pooling/config.json")
        enabled = [key for key in saved if key.startswith("pooling_mode_") and saved[key]]
        flags = [key.removeprefix("pooling_mode_") for key in enabled]
        self.pooling = saved.get("pooling_mode") or " and ".join(POOLINGS.get(f, f) for f in flags)
        if self.pooling not in POOLINGS.values():
            raise SetupError(f"the pooling {self.pooling!r} is not supported")
        self.normalizes = "Normalize" in kinds
        stated = checkpoint.read_json("sentence_bert_config.json").get("max_seq_length")
        self.max_length: int = min(filter(None, [stated, config["max_position_embeddings"]]))
        self.version = f"bert 1 {self.pooling} {self.normalizes}"

    def unit(self, texts: Sequence[Sequence[int]]) -> UnitData:
        tokens = np.array([token for first, *rest in texts for token in (~first, *rest)], "<i4")
        return UnitData(tokens.tobytes(), (len(tokens), 4))

    def patches(self, shape: tuple[int, ...]) -> int:
        return shape[0] if shape[1:] == (4,) else 0
