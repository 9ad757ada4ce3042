"""Gemma 4's audio tower, a conformer, which runs on transformers' own modules."""

from typing import Any

import torch
import transformers
from torch import Tensor

from triptych.runners.backends.torch.eager import torch_threads
from triptych.runners.layers.tower import EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.loading.quantized_weight import dequantize
from triptych.runners.loading.shard import MatrixSlice


class Gemma4AudioTower:
    def __init__(
        self, config: dict[str, Any], options: dict[str, Any], weights: WeightLoader
    ) -> None:
        self._extract = transformers.Gemma4AudioFeatureExtractor.from_dict(dict(options))
        model = transformers.Gemma4AudioModel(
            transformers.Gemma4AudioConfig.from_dict(dict(config))
        )
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 2 and name.endswith(".weight"):
                part = MatrixSlice.whole(tuple(tensor.shape))
                tensor.copy_(dequantize(weights.read_weight(name.removesuffix(".weight"), part)))
            else:
                tensor.copy_(weights.read(name, *tensor.shape))
        self._model = model.eval().requires_grad_(False).to(weights.kernels.device)

    def encode(self, unit: Tensor, run: EncoderPass) -> Tensor:
        samples = (unit.cpu().view(torch.int16).flatten() / 32768).numpy()
        inputs = self._extract([samples], return_tensors="pt").to(run.kernels.device)
        with torch_threads(run.kernels.threads):
            output = self._model(inputs["input_features"], inputs["input_features_mask"])
        rows: Tensor = output.last_hidden_state[output.attention_mask]
        return rows
