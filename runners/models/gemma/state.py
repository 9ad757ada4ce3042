"""Gemma's inputs to a step: scaled embeddings, two rotations, and each layer's own embedding."""

from torch import Tensor

from triptych.runners.interface.request_state import Requests
from triptych.runners.layers.model_state import Embeddings, ModelState
from triptych.runners.layers.rope import RotaryEmbedding
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace
from triptych.runners.models.gemma.family import Gemma3Text
from triptych.runners.models.gemma.layers import rotation_input


class GemmaState(ModelState):
    def __init__(self, family: Gemma3Text, weights: WeightLoader) -> None:
        super().__init__(family, weights)
        config = family.decoder
        self._placeholders = family.placeholders  # These tokens count as padding.
        kinds = {rotation_input(layer): layer for layer in family.layer_configs}
        self._ropes = {name: RotaryEmbedding(layer, self.kernels) for name, layer in kinds.items()}
        self._per_layer: Tensor | None = None
        if width := config.raw.get("hidden_size_per_layer_input"):
            shape = config.raw["vocab_size_per_layer_input"], config.layers * width
            self._per_layer = weights.at(config.prefix).tensor(
                "embed_tokens_per_layer.weight", *shape
            )

    def fill(
        self, batch: Requests, tokens: Tensor, media: Embeddings, workspace: Workspace
    ) -> None:
        for placeholder in self._placeholders:
            tokens = tokens.masked_fill(
                tokens == placeholder, self.config.raw.get("pad_token_id", 0)
            )
        super().fill(batch, tokens, media, workspace)
        if self._per_layer is not None:
            count = len(tokens)
            inputs = workspace.inputs
            inputs["embeddings"][:count] = workspace.hidden[:count]
            parts = self._per_layer.index_select(0, tokens).chunk(self.config.layers, dim=1)
            for index, part in enumerate(parts):
                inputs[f"layer {index}"][:count] = part

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens).to(self.kernels.dtype).mul_(self.config.hidden**0.5)

    def fill_positions(self, batch: Requests, rows: int, workspace: Workspace) -> None:
        for name, rope in self._ropes.items():
            self.fill_rotation(rope, workspace, workspace.inputs[name][:rows])
