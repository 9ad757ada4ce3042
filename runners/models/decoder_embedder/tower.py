"""A Llama-like decoder's layers, run over whole texts as an encoder's blocks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from triptych.runners.backends.interface import Activation
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.rope import RotaryEmbedding
from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderBlock, EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.decoder_embedder.family import DecoderEmbedder
from triptych.runners.models.pooling.encoder import Pooler, TextEncoder
from triptych.runners.models.pooling.units import Text

NAMES = BlockNames(
    out="self_attn.o_proj",
    up="mlp.gate_proj mlp.up_proj",
    down="mlp.down_proj",
    norms=("input_layernorm", "post_attention_layernorm"),
)


def load_embedder(family: DecoderEmbedder, weights: WeightLoader) -> TextEncoder:
    return TextEncoder(DecoderBackbone(family.backbone, weights), Pooler(family.pooling))


class DecoderBackbone:
    """Turns texts into hidden states, and keeps none of their KV."""

    def __init__(self, config: DecoderConfig, weights: WeightLoader) -> None:
        model = weights.at(config.prefix)
        self._words = model.tensor("embed_tokens.weight", *config.embedding_shape)
        self._rope = RotaryEmbedding(config, weights.kernels)
        self._blocks = [_load_block(config, w) for w in model.layers("layers", config.layers)]
        self._norm = model.norm("norm", config.hidden, config.epsilon)

    def __call__(self, texts: Sequence[Text], run: EncoderPass) -> Tensor:
        lengths = [len(text) for text in texts]
        integers = run.kernels.integers
        hidden = self._words[integers(np.concatenate(texts)["id"])].to(run.kernels.dtype)
        positions = integers(np.concatenate([np.arange(length) for length in lengths]))
        run.causal_blocks(hidden, self._blocks, lengths, self._rope.up_to(max(lengths))[positions])
        return run.normalize(hidden, self._norm)


def _load_block(config: DecoderConfig, layer: WeightLoader) -> EncoderBlock:
    sizes = BlockConfig(
        hidden=config.hidden,
        intermediate=config.intermediate,
        heads=config.heads,
        epsilon=config.epsilon,
        activation=Activation.SWIGLU,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
    )
    block = NAMES.load(layer, sizes)
    if "self_attn.q_norm.weight" not in layer:
        return block
    return replace(
        block,
        query_norm=layer.norm("self_attn.q_norm", config.head_dim, config.epsilon),
        key_norm=layer.norm("self_attn.k_norm", config.head_dim, config.epsilon),
    )
