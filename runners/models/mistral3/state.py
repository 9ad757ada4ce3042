"""The model state of Mistral 3, whose prompt has a token between a picture's rows."""

from triptych.runners.interface.request_state import Requests
from triptych.runners.layers.model_state import Embeddings, ModelState
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace
from triptych.runners.models.mistral3.family import Mistral3


class Mistral3State(ModelState):
    def __init__(self, family: Mistral3, weights: WeightLoader) -> None:
        super().__init__(family, weights)
        self._placeholder = family.config["image_token_index"]

    def fill_media(self, batch: Requests, media: Embeddings, workspace: Workspace) -> None:
        self.scatter_media(batch, media, self._placeholder, workspace.hidden)
