"""What the task `embed` asks of each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.embedders.inputs import EmbedInput
from triptych.services.gateway.tasks.handler import Family, TaskHandler

VALUE_BYTES = 8  # An answer holds each float32 twice: as the encoder sent it, and in the response.


class InputEmbedder(TaskHandler[Family], ABC):
    """Embeds checked inputs. Its `open` sets `info.dimensions` and `normalizes`."""

    normalizes: bool  # Whether vectors have unit length, which a shortened one then gets again.

    def check(self, given: EmbedInput) -> None:
        """May refuse an input with RequestError before any file is read, so it has no `pages`."""

    @abstractmethod
    async def embed(
        self, inputs: Sequence[EmbedInput], request: api.EmbedRequest, ctx: RequestContext
    ) -> Iterable[NDArray[np.float32]]:
        """Returns [width] or [tokens, width] for each input, and fills in the request's usage.

        The caller has reserved the memory of one vector for each input, and it cuts the vectors to
        `request.dimensions`.
        """


def choose_prompt(request: api.EmbedRequest, prompts: Mapping[str, str], default: str) -> str:
    """Returns the text of the checkpoint's prompt that a request names. Raises RequestError."""
    name = request.prompt_name
    if not request.HasField("prompt_name"):
        return default
    if name and name not in prompts:
        known = ", ".join(prompts) or "none"
        raise invalid("prompt_name", f"this model has no prompt {name[:80]!r}; it has {known}")
    return prompts.get(name, "")


def refuse_mixed_input(given: EmbedInput, model: str) -> None:
    files = given.conversation.files
    if len(files) > 1 or (files and given.text.strip()):
        cause = f"{model} embeds one picture or one text at a time"
        raise invalid(given.field, f"{cause}; send each as an input of its own")


def unit_length(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    scaled: NDArray[np.float32] = vectors / lengths.clip(min=1e-12)
    return scaled
