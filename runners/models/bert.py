"""BERT, pooled as sentence-transformers would. It is all encoder, so it has no KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.errors import SetupError
from triptych.runners.media import Encoding, Tower, UnitData
from triptych.runners.models.family import Family, Task

if TYPE_CHECKING:
    from triptych.runners.weights import Weights

POOLINGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}


class Texts(Encoding):
    """A unit is the tokens of some texts, as int32, with each text's first one inverted.

    Its embedding has a row for each text.
    """

    prefixes, usual_shape = ("",), (16, 4)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = config = checkpoint.config
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise SetupError("a BERT with relative positions is not supported")
        kinds = [
            module["type"].rpartition(".")[2] for module in checkpoint.read_list("modules.json")
        ]
        if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
            cause = f"its modules.json has {', '.join(kinds) or 'no modules'}"
            raise SetupError(f"a BERT needs Transformer, Pooling and perhaps Normalize; {cause}")
        saved = checkpoint.read_json("1_Pooling/config.json")
        flags = [
            key.removeprefix("pooling_mode_")
            for key in saved
            if key.startswith("pooling_mode_") and saved[key]
        ]
        self._pooling = saved.get("pooling_mode") or " and ".join(POOLINGS.get(f, f) for f in flags)
        if self._pooling not in POOLINGS.values():
            raise SetupError(f"the pooling {self._pooling!r} is not supported")
        self._normalises = "Normalize" in kinds
        stated = checkpoint.read_json("sentence_bert_config.json").get("max_seq_length")
        self.max_length: int = min(filter(None, [stated, config["max_position_embeddings"]]))
        self.version = f"bert 1 {self._pooling} {self._normalises}"

    def unit(self, texts: Sequence[Sequence[int]]) -> UnitData:
        tokens = np.array([token for first, *rest in texts for token in (~first, *rest)], "<i4")
        return UnitData(tokens.tobytes(), (len(tokens), 4))

    def patches(self, shape: tuple[int, ...]) -> int:
        return shape[0] if shape[1:] == (4,) else 0

    def load_tower(self, weights: Weights) -> Tower:
        from triptych.runners.towers.bert import PooledBert

        return PooledBert(self._config, self._pooling, self._normalises, weights)


class Bert(Family):
    tasks = (Task.EMBED,)
    renames = ((r"^bert\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias"))

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.texts = Texts(checkpoint)

    @property
    def encoding(self) -> Encoding:
        return self.texts
