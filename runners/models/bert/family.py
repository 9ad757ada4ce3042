"""BERT and its relatives, with a pooler or with a classifier of pairs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.task import Task
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.bert.config import classifier_modules, usable_positions
from triptych.runners.models.pooling.config import MODEL_CONFIG, module_kinds
from triptych.runners.models.pooling.family import Embedder, PoolingFamily

if TYPE_CHECKING:
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader

RENAMES = ((r"^(bert|roberta|mpnet)\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias"))


class BertEmbedder(Embedder):
    renames = RENAMES

    def read_architecture(self) -> int:
        return usable_positions(self.config)

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.bert.tower import BertBackbone
        from triptych.runners.models.pooling.encoder import Pooler, TextEncoder

        return TextEncoder(BertBackbone(self.config, weights), Pooler(self.pooling))


class CrossEncoder(PoolingFamily):
    """Reads a query and a document as one text. The text's row has one value, a logit."""

    tasks, renames = (Task.RERANK,), RENAMES

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if (kinds := module_kinds(checkpoint)) not in ([], ["Transformer"]):
            cause = f"its modules.json has {', '.join(kinds)}"
            raise SetupError(f"a cross-encoder needs Transformer alone; {cause}")
        if (labels := len(self.config["id2label"])) != 1:
            raise SetupError(f"a cross-encoder has one label, and this classifier has {labels}")
        self.applies_sigmoid = self._read_activation() == "Sigmoid"
        # Only BERT's tokenizers tell the model which text of a pair a token is from.
        inputs = checkpoint.read_json("tokenizer_config.json").get("model_input_names")
        has_types = self.model_type == "bert" and self.config["type_vocab_size"] > 1
        self.reads_token_types: bool = has_types and (not inputs or "token_type_ids" in inputs)

    def read_architecture(self) -> int:
        return usable_positions(self.config)

    def _read_activation(self) -> str:
        """sentence-transformers has saved it in three places. The newest is first here."""
        path: str = (
            self.checkpoint.read_json(MODEL_CONFIG).get("activation_fn")
            or (self.config.get("sentence_transformers") or {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )
        name = path.rpartition(".")[2]
        if not path.startswith("torch.nn.") or name not in ("Sigmoid", "Identity"):
            raise SetupError(f"a cross-encoder with the activation {path!r} is not supported")
        return name

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.bert.tower import BertBackbone, Classifier
        from triptych.runners.models.pooling.encoder import TextEncoder

        return TextEncoder(BertBackbone(self.config, weights), Classifier(self.config, weights))

    def linear_shapes(self) -> dict[str, tuple[int, ...]]:
        """The last module runs outside the kernels, where no adapter would reach it."""
        shapes = super().linear_shapes()
        shapes.pop(classifier_modules(self.config)[1], None)
        return shapes
