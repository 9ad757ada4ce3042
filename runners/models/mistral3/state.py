"""The model state of Mistral 3, whose prompt has a token between a picture's rows."""

from triptych.runners.interface.request_state import Requests
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.model_state import Embeddings, ModelState
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class Mistral3State(ModelState):
    def __init__(self, config: DecoderConfig, weights: WeightLoader, placeholder: int) -> None:
        super().__init__(config, weights)
        self._placeholder = placeholder

    def fill_media(self, batch: Requests, media: Embeddings, workspace: Workspace) -> None:
        self.scatter_media(batch, media, self._placeholder, workspace.hidden)
