"""A transformers model's picture features: what its own forward pass hands to its decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn

from triptych.runners.backends.torch.eager import torch_threads
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions
from triptych.runners.interface.request import MediaItem, Unit
from triptych.runners.layers.mrope import mrope_positions, slice_positions
from triptych.runners.layers.tower import EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.transformers_tier.architecture import refusal
from triptych.runners.models.transformers_tier.family import TransformersModel
from triptych.runners.models.transformers_tier.loading import load_model, refusing, run_until

KNOWN_INPUTS = (
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "mm_token_type_ids",
    "cache_position",
)


def _sees_ahead(mask: Tensor) -> bool:
    return bool((mask if mask.dtype == torch.bool else mask == 0).triu(1).any())


class _ZeroEmbedding(nn.Module):
    """Stands for the table of token embeddings, which an encoder does not need."""

    def __init__(self, width: int, weights: WeightLoader) -> None:
        super().__init__()
        self.weight = weights.kernels.buffer(1, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.weight.new_zeros(*tokens.shape, self.weight.shape[1])


class TransformersEncoder:
    """Raises SetupError for a model whose pictures do more than replace their placeholders."""

    def __init__(self, family: TransformersModel, weights: WeightLoader) -> None:
        assert family.processor
        embedding = _ZeroEmbedding(family.architecture["width"], weights)

        def drop_decoder(model: Any) -> None:
            dropped = [*model.get_decoder().children(), model.get_output_embeddings()]
            stand_ins = {part: nn.Identity() for part in dropped} | {
                model.get_input_embeddings(): embedding
            }
            for name, module in list(model.named_modules()):
                if module in stand_ins:
                    model.set_submodule(name, stand_ins[module])
            model.tie_weights = lambda *_, **__: None
            model.all_tied_weights_keys = {}

        self._processor = family.processor
        self._kernels = weights.kernels
        self._model = load_model(family, weights, drop_decoder, packs_all=False)
        with refusing(self._model.config, "a trial picture"):
            self._processor.check()
            self._check(family.architecture["has_mrope"])

    @torch.inference_mode()
    def _decoder_inputs(
        self, picture: PIL.Image.Image, around: str = ""
    ) -> tuple[dict[str, Any], Tensor]:
        """Returns the decoder's arguments, and which of its rows are placeholders."""
        inputs = self._processor.inputs(picture, around)
        kernels = self._kernels
        for name, x in inputs.items():
            if isinstance(x, Tensor):
                inputs[name] = x.to(
                    kernels.device, kernels.dtype if x.is_floating_point() else None
                )
        with torch_threads(kernels.threads):
            _, given = run_until(self._model, self._model.get_decoder(), "decoder", **inputs)
        return given, inputs["input_ids"][0] == self._processor.placeholder

    def _check(self, has_mrope: bool) -> None:
        size = self._processor.typical_shape[1::-1]
        given, marks = self._decoder_inputs(PIL.Image.new("RGB", size, "teal"), around="a")
        config = self._model.config
        places = marks.nonzero().flatten().tolist()
        for name, value in given.items():
            if isinstance(value, Tensor | list | tuple) and name not in KNOWN_INPUTS:
                raise refusal(config, f"its decoder takes {name} from a picture")
        if not torch.equal(given["inputs_embeds"][0].any(1), marks):
            raise refusal(config, "its pictures do more than replace their placeholders")
        masks = given.get("attention_mask")
        for mask in masks.values() if isinstance(masks, dict) else [masks]:
            if isinstance(mask, Tensor) and mask.ndim == 4 and _sees_ahead(mask):
                raise refusal(config, "some of its tokens attend to later ones")
        plan = self._processor.plan(MediaMetadata(Modality.IMAGE, *size), ProcessingOptions())
        item = MediaItem((Unit(b"", places[0], places[-1] + 1, len(places)),), plan.layout)
        ours = slice_positions(mrope_positions([item] if has_mrope else []), 0, len(marks))
        theirs = given.get("position_ids")
        theirs = (
            np.arange(len(marks))
            if theirs is None
            else theirs.view(-1, len(marks))[-3:].cpu().numpy()
        )
        if (ours != theirs).any():
            raise refusal(config, "it gives a picture's tokens positions of its own")

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        pictures = (PIL.Image.fromarray(unit.cpu().numpy()) for unit in units)
        return [
            given["inputs_embeds"][0, marks] for given, marks in map(self._decoder_inputs, pictures)
        ]
