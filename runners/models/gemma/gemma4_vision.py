"""Gemma 4's vision tower. It clamps around each linear module, so nothing in a block is fused."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.interface import Attention, Heads, Norm, allocate_kv
from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.request import blocks_for
from triptych.runners.layers import tower
from triptych.runners.layers.patches import PixelNormalizer, grid_rotation
from triptych.runners.layers.rope import inverse_frequencies
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.loading.shard import MatrixSlice


class _ClippedLinear:
    def __init__(self, weights: WeightLoader, part: MatrixSlice, clipped: bool) -> None:
        self._weight = weights.linear({"linear": part})
        names = ("input_min", "input_max", "output_min", "output_max")
        self._bounds = [float(weights.read(name)) for name in names if clipped]

    def __call__(self, x: Tensor, run: tower.EncoderPass) -> Tensor:
        if not self._bounds:
            return run.linear(x, self._weight)
        return run.linear(x.clamp(*self._bounds[:2]), self._weight).clamp_(*self._bounds[2:])


class _Block:
    def __init__(self, config: dict[str, Any], weights: WeightLoader) -> None:
        hidden = config["hidden_size"]
        inner = config["intermediate_size"]
        epsilon = config["rms_norm_eps"]
        self.heads = heads = Heads(
            config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
        )
        # Each half of a head turns by one axis. Swapping its middle quarters, in queries and keys
        # alike, makes that the kernels' own rotation, of a first half against a second.
        order = torch.arange(heads.dim).view(2, 2, -1).transpose(0, 1).flatten()

        def linear(name: str, outputs: int, inputs: int, reorders: bool = False) -> _ClippedLinear:
            part = MatrixSlice.whole((outputs, inputs))
            if reorders:
                part = part._replace(
                    rows=torch.arange(outputs).view(-1, heads.dim)[:, order].flatten().tolist()
                )
            return _ClippedLinear(weights.at(name), part, config["use_clipped_linears"])

        counts = {"q": heads.queries, "k": heads.kv, "v": heads.kv}
        self._qkv = [
            linear(f"self_attn.{x}_proj", n * heads.dim, hidden, x != "v")
            for x, n in counts.items()
        ]
        self._out = linear("self_attn.o_proj", hidden, heads.queries * heads.dim)
        self._gate, self._up = (
            linear(f"mlp.{name}_proj", inner, hidden) for name in ("gate", "up")
        )
        self._down = linear("mlp.down_proj", hidden, inner)
        q, k = (weights.float32(f"self_attn.{x}_norm.weight", heads.dim)[order] for x in "qk")
        # Scores are not divided by the root of head_dim, as the kernels' are.
        self._q_norm = Norm(q * heads.dim**0.5, epsilon)
        self._k_norm = Norm(k, epsilon)
        self._v_norm = Norm.without_gain(heads.dim, epsilon, weights.kernels.device)
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self._norms = [weights.norm(f"{name}_layernorm", hidden, epsilon) for name in names]

    def __call__(self, hidden: Tensor, shared: Attention, run: tower.EncoderPass) -> Tensor:
        """`shared` has what all blocks' attention has in common."""
        x = run.normalize(hidden, self._norms[0])
        program = run.kernels.program()
        attention = replace(
            shared, query_norm=self._q_norm, key_norm=self._k_norm, value_norm=self._v_norm
        )
        attended = run.kernels.buffer(len(x), self.heads.queries * self.heads.dim)
        program.attention(
            torch.cat([linear(x, run) for linear in self._qkv], 1), attention, attended
        )
        program.run(len(x))
        hidden += run.normalize(self._out(attended, run), self._norms[1])
        x = run.normalize(hidden, self._norms[2])
        inner = functional.gelu(self._gate(x, run), approximate="tanh").mul_(self._up(x, run))
        return hidden.add_(run.normalize(self._down(inner, run), self._norms[3]))


class Gemma4VisionTower:
    def __init__(
        self, config: dict[str, Any], image_options: dict[str, Any], weights: WeightLoader
    ) -> None:
        if config["hidden_activation"] != "gelu_pytorch_tanh":
            raise SetupError(f"the activation {config['hidden_activation']!r} is not supported")
        self._pixels = PixelNormalizer(image_options, weights.kernels.device)
        self._patch = config["patch_size"]
        self._pooled = config["pooling_kernel_size"]
        width = config["hidden_size"]
        embedder = weights.at("patch_embedder")
        self._embed = embedder.sensitive_linear("input_proj", width, 3 * self._patch**2)
        self._positions = embedder.tensor(
            "position_embedding_table", 2, config["position_embedding_size"], width
        )
        layers = weights.layers("encoder.layers", config["num_hidden_layers"])
        self._blocks = [_Block(config, layer) for layer in layers]
        theta = config["rope_parameters"]["rope_theta"]
        self._frequencies = inverse_frequencies(theta, config["head_dim"] // 2)
        self._standard = [
            weights.float32(name, width)
            for name in ("std_bias", "std_scale")
            if config["standardize"]
        ]

    def encode(self, unit: Tensor, run: tower.EncoderPass) -> Tensor:
        """Returns a row for each square of patches, in float32."""
        kernels = run.kernels
        patch = self._patch
        pooled = self._pooled
        heads = self._blocks[0].heads
        rows = len(unit) // patch
        columns = unit.shape[1] // patch
        pixels = (2 * self._pixels.normalize(unit) - 1).view(rows, patch, columns, -1)
        learned = self._positions[0, :columns].float() + self._positions[1, :rows, None].float()
        hidden = run.linear(
            pixels.transpose(1, 2).reshape(rows * columns, -1), self._embed, learned.flatten(0, 1)
        )

        coordinates = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        rotation = grid_rotation(coordinates, self._frequencies, kernels)
        blocks = blocks_for(len(hidden))
        batch = PagedBatch(len(hidden), blocks)
        batch.fill(tower.varlen_segments([len(hidden)]))
        kv = allocate_kv(kernels, blocks, 1, heads.kv, heads.dim)
        for block in self._blocks:
            hidden = block(hidden, Attention(heads, batch, kv[:, 0], rotation), run)

        squares = hidden.float().view(rows // pooled, pooled, columns // pooled, pooled, -1)
        features: Tensor = squares.mean((1, 3)).flatten(0, 1) * hidden.shape[1] ** 0.5
        return (features - self._standard[0]) * self._standard[1] if self._standard else features
