"""Gemma 4's audio tower, a conformer: transformers' own modules around our linear kernels."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from triptych.runners.backends.interface import PackedLinear
from triptych.runners.backends.torch.eager import torch_threads
from triptych.runners.layers.tower import EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader


class _PassLinear(nn.Module):
    """Stands for an nn.Linear, and computes in the pass that it was last given."""

    run: EncoderPass

    def __init__(self, packed: PackedLinear) -> None:
        super().__init__()
        self._packed = packed
        self.weight = torch.empty(0)  # transformers may look here for a type.

    def forward(self, x: Tensor) -> Tensor:
        return self.run.linear(x.flatten(0, -2), self._packed).float().view(*x.shape[:-1], -1)


class Gemma4AudioTower:
    def __init__(
        self, config: dict[str, Any], options: dict[str, Any], weights: WeightLoader
    ) -> None:
        self._extract = transformers.Gemma4AudioFeatureExtractor.from_dict(dict(options))
        model = transformers.Gemma4AudioModel(
            transformers.Gemma4AudioConfig.from_dict(dict(config))
        )
        self._linears = []
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear):
                linear = _PassLinear(weights.sensitive_linear(name, *module.weight.shape))
                model.set_submodule(name, linear)
                self._linears.append(linear)
        for name, tensor in model.state_dict().items():
            tensor.copy_(weights.read(name, *tensor.shape))
        model.subsample_conv_projection.to(memory_format=torch.channels_last)
        self._model = model.eval().requires_grad_(False).to(weights.kernels.device)

    def encode(self, unit: Tensor, run: EncoderPass) -> Tensor:
        samples = (unit.cpu().view(torch.int16).flatten() / 32768).numpy()
        inputs = self._extract([samples], return_tensors="pt").to(run.kernels.device)
        for linear in self._linears:
            linear.run = run
        with torch_threads(run.kernels.threads):
            output = self._model(inputs["input_features"], inputs["input_features_mask"])
        rows: Tensor = output.last_hidden_state[output.attention_mask]
        return rows
