"""BERT and its relatives, with a pooler or with a classifier of pairs."""

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.task import Task
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.bert.config import classifier_modules, usable_positions
from triptych.runners.models.pooling.config import MODEL_CONFIG, module_kinds
from triptych.runners.models.pooling.family import Embedder, PoolingFamily

RENAMES = ((r"^(bert|roberta|mpnet)\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias"))


class BertEmbedder(Embedder):
    renames = RENAMES
    encoder_loader = "triptych.runners.models.bert.tower:load_embedder"

    def read_architecture(self) -> int:
        return usable_positions(self.config)


class CrossEncoder(PoolingFamily):
    """Reads a query and a document as one text. The text's row has one value, a logit."""

    tasks = (Task.RERANK,)
    renames = RENAMES
    encoder_loader = "triptych.runners.models.bert.tower:load_cross_encoder"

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

    def linear_shapes(self) -> dict[str, tuple[int, ...]]:
        """The last module runs outside the kernels, where no adapter would reach it."""
        shapes = super().linear_shapes()
        shapes.pop(classifier_modules(self.config)[1], None)
        return shapes
