"""One decoder for the Llama-like families."""

from typing import Any

import torch
from torch import Tensor

from triptych.runners.kernels.interface import Activation, Attention, Heads, Kernels, Norm
from triptych.runners.kernels.memory import lazy_zeros
from triptych.runners.kernels.paged import PagedBatch, PagedKv
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.weights import Weights


class DecoderLayer:
    def __init__(self, config: DecoderConfig, index: int, weights: Weights, kernels: Kernels):
        at = f"{config.prefix}.layers.{index}"

        def norm(name: str) -> Norm:
            return weights.norm(f"{at}.{name}", config.epsilon)

        def pack(module: str, parts: str, *rest: Any) -> Any:
            names = [f"{at}.{module}.{part}_proj" for part in parts.split()]
            return kernels.pack(weights.projection(names, *rest))

        self.qkv = pack("self_attn", "q k v", norm("input_layernorm"))
        self.out = pack("self_attn", "o")
        self.gate_up = pack("mlp", "gate up", norm("post_attention_layernorm"), Activation.SWIGLU)
        self.down = pack("mlp", "down")
        self.head_norms: list[Norm] = []
        if f"{at}.self_attn.q_norm.weight" in weights:
            self.head_norms = [norm("self_attn.q_norm"), norm("self_attn.k_norm")]


class DecoderWeights:
    def __init__(self, config: DecoderConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        embedding = f"{config.prefix}.embed_tokens"
        self.embedding = weights.read(f"{embedding}.weight").clone()
        self.layers = [DecoderLayer(config, i, weights, kernels) for i in range(config.layers)]
        head = "lm_head" if "lm_head.weight" in weights else embedding
        final_norm = weights.norm(f"{config.prefix}.norm", config.epsilon)
        self.head = kernels.pack(weights.projection([head], final_norm))


class Decoder:
    """Fill `hidden`, `rotation` and the batch, then call forward."""

    def __init__(
        self,
        weights: DecoderWeights,
        kernels: Kernels,
        kv: PagedKv,
        batch: PagedBatch,
        max_sequences: int,
    ) -> None:
        config, rows = weights.config, len(batch.positions)
        heads = Heads(config.heads, config.kv_heads, config.head_dim)
        self.hidden = hidden = torch.zeros(rows, config.hidden)
        self.rotation = torch.zeros(rows, config.head_dim)
        qkv = torch.zeros(rows, (heads.queries + 2 * heads.kv) * heads.dim)
        attended = torch.zeros(rows, heads.queries * heads.dim)
        inner = torch.zeros(rows, config.intermediate)

        # Only the rows that are sampled from go on past the last layer's attention.
        self._body, self._head = kernels.program(), kernels.program()
        self._attended, self._last = attended, torch.zeros(max_sequences, config.hidden)
        self._last_attended = torch.zeros(max_sequences, heads.queries * heads.dim)
        self._logits = lazy_zeros(max_sequences, len(weights.embedding))
        program = self._body
        for index, layer in enumerate(weights.layers):
            pages = kv.pages[:, index]
            attention = Attention(heads, batch, pages, True, self.rotation, *layer.head_norms)
            program.linear(hidden, layer.qkv, qkv)
            program.attention(qkv, attention, attended)
            if layer is weights.layers[-1]:
                program, hidden, attended = self._head, self._last, self._last_attended
            program.linear(attended, layer.out, hidden, add=hidden)
            program.linear(hidden, layer.gate_up, inner)
            program.linear(inner, layer.down, hidden, add=hidden)
        self._head.linear(self._last, weights.head, self._logits)

    def forward(self, rows: int, wanted: list[int]) -> Tensor:
        """Logits for the wanted rows, valid until the next call."""
        self._body.run(rows)
        if wanted:
            self._last.numpy()[: len(wanted)] = self.hidden.numpy()[wanted]
            self._last_attended.numpy()[: len(wanted)] = self._attended.numpy()[wanted]
            self._head.run(len(wanted))
        return self._logits[: len(wanted)]
