"""Whisper's encoder, from samples by way of a log-mel spectrogram."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank

from triptych.runners.backends.interface import Activation
from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderPass, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader, activation_named

NAMES = BlockNames(up="fc1", down="fc2", norms=("self_attn_layer_norm", "final_layer_norm"))
EPSILON = 1e-5


class WhisperEncoder:
    def __init__(
        self, config: dict[str, Any], features: dict[str, int], weights: WeightLoader
    ) -> None:
        """`features` has the settings of Whisper's feature extractor."""
        rate = features["sampling_rate"]
        device = weights.kernels.device
        self._samples = rate * features["chunk_length"]
        self._hop = features["hop_length"]
        self._window = torch.hann_window(features["n_fft"], device=device)
        bins = features["n_fft"] // 2 + 1
        mels = config["num_mel_bins"]
        width = config["d_model"]
        filters = mel_filter_bank(bins, mels, 0, 8000, rate, "slaney", "slaney")
        self._filters = torch.from_numpy(filters).to(device, torch.float32)
        self._convolutions = [
            weights.sensitive_linear(name, width, channels, 3, activation=Activation.GELU)
            for name, channels in (("conv1", mels), ("conv2", width))
        ]
        self._positions = weights.float32(
            "embed_positions.weight", config["max_source_positions"], width
        )
        sizes = width, config["encoder_ffn_dim"], config["encoder_attention_heads"]
        block = BlockConfig(*sizes, EPSILON, activation_named(config["activation_function"]))
        layers = weights.layers("layers", config["encoder_layers"])
        self._blocks = [NAMES.load(layer, block) for layer in layers]
        self.norm = weights.norm("layer_norm", width, EPSILON)

    def _spectrogram(self, unit: Tensor) -> Tensor:
        """Returns a unit's log-mel spectrogram, as [frames, mels]."""
        samples = unit.view(torch.int16).flatten() / 32768
        samples = functional.pad(samples, (0, self._samples - len(unit)))
        spectrum = torch.stft(
            samples, len(self._window), self._hop, window=self._window, return_complex=True
        ).T[:-1]
        power = spectrum.real.square() + spectrum.imag.square()
        logarithm = (power @ self._filters).clamp(min=1e-10).log10()
        return (torch.maximum(logarithm, logarithm.max() - 8) + 4) / 4

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        hidden = self.hidden_states(units, [len(self._positions)] * len(units), run)
        return run.normalize(hidden, self.norm).chunk(len(units))

    def hidden_states(
        self, units: Sequence[Tensor], rows: Sequence[int], run: EncoderPass
    ) -> Tensor:
        """Runs the blocks on so many first rows of each unit's window, up to the last norm."""
        x = torch.stack(list(map(self._spectrogram, units)))
        for stride, weight in zip((1, 2), self._convolutions, strict=True):
            taps = functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2).flatten(0, 1)
            x = run.linear(taps, weight).view(len(units), -1, weight.outputs)
        x += self._positions
        hidden = torch.cat([own[:count] for own, count in zip(x, rows, strict=True)])
        return run.blocks(hidden, self._blocks, varlen_segments(rows))
