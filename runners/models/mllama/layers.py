"""Mllama's cross-attention layers, and which pictures each token sees."""

from collections.abc import Sequence

from triptych.runners.interface.request import MediaItem
from triptych.runners.layers.attention import CrossAttention
from triptych.runners.layers.cross_attention_state import CrossAttentionSpan, CrossAttentionState
from triptych.runners.layers.feed_forward import FeedForward
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Sublayer
from triptych.runners.models.llama.layers import layer_norms, llama_layer
from triptych.runners.models.mllama.family import Mllama


def load_layer(family: Mllama, index: int, weights: WeightLoader) -> list[Sublayer]:
    config = family.decoder
    if index not in config.raw["cross_attention_layers"]:
        return llama_layer(config.for_layer(index), weights)
    first, second = layer_norms(config, weights)
    gates = [weights.tanh_gate(f"cross_attn_{name}_gate") for name in ("attn", "mlp")]
    return [
        CrossAttention(config, weights.at("cross_attn"), first, gates[0]),
        FeedForward(config, weights.at("mlp"), second, factor=gates[1]),
    ]


class MllamaState(CrossAttentionState):
    def __init__(self, family: Mllama, weights: WeightLoader) -> None:
        cross = len(family.decoder.raw["cross_attention_layers"])
        super().__init__(family, weights, family.decoder.layers - cross, cross)

    def attention_spans(self, items: Sequence[MediaItem]) -> list[CrossAttentionSpan]:
        """A token sees the last picture before it, and any that come right before that one. With
        no picture before it, a token passes through the cross-attention layers unchanged."""
        spans = [CrossAttentionSpan(0, range(0), False)]
        first = end = 0
        for position, real, _ in (item.layout for item in items):
            first = first if position == spans[-1].start + 1 else end
            end += real
            spans.append(CrossAttentionSpan(position, range(first, end), True))
        return spans
