"""A Llama-like decoder's layers, run over whole texts as an encoder's blocks."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from triptych.runners.backends.interface import Activation, Heads
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.rope import RotaryEmbedding
from triptych.runners.layers.tower import EncoderBlock, EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.pooling.units import Text


class DecoderBackbone:
    """Turns texts into hidden states, and keeps none of their KV."""

    def __init__(self, config: DecoderConfig, weights: WeightLoader) -> None:
        model = weights.at(config.prefix)
        self._words = model.tensor("embed_tokens.weight", *config.embedding_shape)
        self._rope = RotaryEmbedding(config, weights.kernels)
        self._blocks = [_load_block(config, w) for w in model.layers("layers", config.layers)]
        self._norm = model.norm("norm", config.hidden, config.epsilon)

    def __call__(self, texts: Sequence[Text], run: EncoderPass) -> Tensor:
        lengths, integers = [len(text) for text in texts], run.kernels.integers
        hidden = self._words[integers(np.concatenate(texts)["id"])].to(run.kernels.dtype)
        positions = integers(np.concatenate([np.arange(length) for length in lengths]))
        run.causal_blocks(hidden, self._blocks, lengths, self._rope.up_to(max(lengths))[positions])
        return run.normalize(hidden, self._norm)


def _load_block(config: DecoderConfig, layer: WeightLoader) -> EncoderBlock:
    hidden, inner, dim, epsilon = (
        config.hidden,
        config.intermediate,
        config.head_dim,
        config.epsilon,
    )
    attention, mlp = layer.at("self_attn"), layer.at("mlp")
    queries, kv = (config.heads * dim, hidden), (config.kv_heads * dim, hidden)
    first = layer.norm("input_layernorm", hidden, epsilon)
    second = layer.norm("post_attention_layernorm", hidden, epsilon)
    ups = dict.fromkeys(("gate_proj", "up_proj"), (inner, hidden))
    has_qk_norms = "q_norm.weight" in attention
    return EncoderBlock(
        attention.linear({"q_proj": queries, "k_proj": kv, "v_proj": kv}, first),
        attention.linear({"o_proj": queries[::-1]}),
        mlp.linear(ups, second, Activation.SWIGLU),
        mlp.linear({"down_proj": (hidden, inner)}),
        Heads(config.heads, config.kv_heads, dim),
        query_norm=attention.norm("q_norm", dim, epsilon) if has_qk_norms else None,
        key_norm=attention.norm("k_norm", dim, epsilon) if has_qk_norms else None,
    )
