"""The families that make one row of each text, on encoders alone and with no KV cache."""

from abc import ABC, abstractmethod

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import EncoderSpec
from triptych.runners.interface.task import Task
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.pooling.config import MODEL_CONFIG, PoolingConfig, TextConfig
from triptych.runners.models.pooling.units import TextUnitSpec


def refuse_own_code(checkpoint: Checkpoint) -> None:
    if any(name.startswith("AutoModel") for name in checkpoint.config.get("auto_map") or ()):
        cause = "its config's auto_map names a model of its own"
        raise SetupError(f"{cause}, and a checkpoint's own code is never run")


class PoolingFamily(ModelFamily, ABC):
    """An embedder or a cross-encoder."""

    encoder_prefixes = ("",)
    window: int | None = None  # A sliding window, which no text may be longer than.

    def __init__(self, checkpoint: Checkpoint) -> None:
        refuse_own_code(checkpoint)
        super().__init__(checkpoint)
        self.texts = TextConfig.read(checkpoint, self.read_architecture())

    @abstractmethod
    def read_architecture(self) -> int:
        """Checks the config, and returns the most tokens that the model can take in a text."""

    @property
    def encoder_spec(self) -> EncoderSpec:
        return TextUnitSpec("texts 2")


class Embedder(PoolingFamily):
    """A model whose hidden states are pooled as sentence-transformers would."""

    tasks = (Task.EMBED,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.pooling = self.read_pooling()
        width = self.read_width()
        stated = checkpoint.read_json(MODEL_CONFIG).get("truncate_dim")
        self.dimensions: int = min(stated or width, width)

    def read_pooling(self) -> PoolingConfig:
        return PoolingConfig.read(self.checkpoint)

    def read_width(self) -> int:
        """Returns the number of values in the encoder's vectors."""
        return int(self.config["hidden_size"])

    @property
    def encoder_spec(self) -> EncoderSpec:
        return TextUnitSpec(f"texts 2 {self.pooling.mode} {self.pooling.normalizes}")
