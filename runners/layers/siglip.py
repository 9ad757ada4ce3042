"""A SigLIP vision tower over square tiles, and the pixel-shuffle projector that follows it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triptych.runners.kernels.eager import normalise
from triptych.runners.kernels.interface import Activation, Attention, Heads, Kernels
from triptych.runners.kernels.memory import lazy_zeros
from triptych.runners.kernels.paged import PagedBatch, padded_dim
from triptych.runners.request import BLOCK_TOKENS, blocks_for
from triptych.runners.weights import Weights


class SiglipTower:
    def __init__(
        self,
        config: dict[str, Any],
        prefix: str,
        weights: Weights,
        kernels: Kernels,
        tile: int,
        max_tiles: int,
    ) -> None:
        width, epsilon = config["hidden_size"], config["layer_norm_eps"]
        count = config["num_attention_heads"]
        heads = Heads(count, count, width // count)
        self._patch: int = config["patch_size"]
        self.side = tile // self._patch
        patches = self.side**2
        rows, blocks = max_tiles * patches, blocks_for(patches)

        # Each tile is a sequence, in pages that every layer uses again.
        self._batch = PagedBatch(rows, max_tiles * blocks)
        self._tiles = [(0, patches, range(i * blocks, (i + 1) * blocks)) for i in range(max_tiles)]
        pages = lazy_zeros(count, max_tiles * blocks, 2, BLOCK_TOKENS * padded_dim(heads.dim))
        attention = Attention(heads, self._batch, pages.transpose(0, 1), causal=False)

        table = weights.floats(f"{prefix}.embeddings.position_embedding.weight")
        positions = table[_position_ids(self.side, config["image_size"] // self._patch)]
        self._pixels = lazy_zeros(rows, 3 * self._patch**2)
        self._hidden = hidden = lazy_zeros(rows, width)
        qkv, attended = lazy_zeros(rows, 3 * width), lazy_zeros(rows, width)
        inner = lazy_zeros(rows, config["intermediate_size"])

        def pack(at: str, modules: str, norm: str = "", *activation: Activation) -> Any:
            names = [f"{at}.{module}" for module in modules.split()]
            before = weights.norm(f"{at}.{norm}", epsilon) if norm else None
            return kernels.pack(weights.projection(names, before, *activation))

        self._program = program = kernels.program()
        embedding = weights.projection([f"{prefix}.embeddings.patch_embedding"])
        embed = kernels.pack(replace(embedding, sensitive=True))
        program.linear(self._pixels, embed, hidden, add=positions.repeat(max_tiles, 1))
        for index in range(config["num_hidden_layers"]):
            at = f"{prefix}.encoder.layers.{index}"
            q_k_v = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
            program.linear(hidden, pack(at, q_k_v, "layer_norm1"), qkv)
            program.attention(qkv, attention, attended)
            program.linear(attended, pack(at, "self_attn.out_proj"), hidden, add=hidden)
            program.linear(hidden, pack(at, "mlp.fc1", "layer_norm2", Activation.GELU_TANH), inner)
            program.linear(inner, pack(at, "mlp.fc2"), hidden, add=hidden)
        self._final_norm = weights.norm(f"{prefix}.post_layernorm", epsilon)

    def forward(self, pixels: Tensor) -> Tensor:
        """[tiles, height, width, 3], normalised, to [tiles, side, side, hidden]."""
        tiles, side, patch = len(pixels), self.side, self._patch
        rows = self._batch.fill(self._tiles[:tiles])
        grid = pixels[:, : side * patch, : side * patch].reshape(tiles, side, patch, side, patch, 3)
        patches = grid.permute(0, 1, 3, 5, 2, 4)
        self._pixels[:rows].view(patches.shape).copy_(patches)
        self._program.run(rows)
        return normalise(self._hidden[:rows], self._final_norm).view(tiles, side, side, -1)


def _position_ids(side: int, trained_side: int) -> Tensor:
    """The learned position of each patch. Float32 rounding here must match transformers'."""
    edges = torch.arange(1 / trained_side, 1.0, 1 / trained_side)
    places = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    cells = torch.bucketize(places, edges, right=True)
    return (cells[:, None] * trained_side + cells).flatten()


class ShuffledSiglip:
    """Tiles of bytes to LM embeddings: each square of `factor` patches a side makes one token."""

    def __init__(
        self,
        tower: SiglipTower,
        projector: str,
        factor: int,
        normalisation: tuple[float, list[float], list[float]],
        weights: Weights,
        kernels: Kernels,
        max_tiles: int,
    ) -> None:
        self._tower, self._factor = tower, factor
        self._scale, mean, deviation = normalisation
        self._mean, self._deviation = torch.tensor(mean), torch.tensor(deviation)
        projection = replace(weights.projection([projector]), sensitive=True)
        rows = max_tiles * (tower.side // factor) ** 2
        self._out, self._shuffled = (torch.zeros(rows, size) for size in projection.weight.shape)
        self._program = kernels.program()
        self._program.linear(self._shuffled, kernels.pack(projection), self._out)

    def encode(self, units: Tensor) -> Tensor:
        pixels = units.float().mul_(self._scale).sub_(self._mean).div_(self._deviation)
        tiles, factor, side = len(units), self._factor, self._tower.side // self._factor
        squares = self._tower.forward(pixels).view(tiles, side, factor, side, factor, -1)
        squares, rows = squares.transpose(2, 3), tiles * side * side
        self._shuffled[:rows].view(squares.shape).copy_(squares)
        self._program.run(rows)
        return self._out[:rows].view(tiles, side * side, -1).clone()
