"""Mllama's cross-attention layers, and which pictures each token sees."""

from collections.abc import Sequence

from triptych.runners.layers.attention import CrossAttention
from triptych.runners.layers.cross_state import CrossState, Sight
from triptych.runners.layers.decoder import Sublayer
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.feed_forward import FeedForward
from triptych.runners.layers.llama import layer_norms
from triptych.runners.request import Item
from triptych.runners.weights import Weights


def cross_layer(config: DecoderConfig, weights: Weights) -> list[Sublayer]:
    first, second = layer_norms(config, weights)
    gates = [weights.gate(f"cross_attn_{name}_gate") for name in ("attn", "mlp")]
    return [
        CrossAttention(config, weights.at("cross_attn"), first, gates[0]),
        FeedForward(config, weights.at("mlp"), second, factor=gates[1]),
    ]


class MllamaState(CrossState):
    """All the pictures' real tiles are stored first, and then their tiles of padding."""

    def places(self, items: Sequence[Item], index: int) -> list[range]:
        real = [item.layout[1] for item in items]
        padding = [item.units[0].rows - item.layout[1] for item in items]
        first, second = sum(real[:index]), sum(real) + sum(padding[:index])
        return [range(first, first + real[index]), range(second, second + padding[index])]

    def sights(self, items: Sequence[Item]) -> list[Sight]:
        """A token sees the last picture before it, and any that come right before that one."""
        sights, first, end = [super().sights(items)[0]._replace(of_media=False)], 0, 0
        for position, real, _ in (item.layout for item in items):
            first = first if position == sights[-1].start + 1 else end
            sights.append(Sight(position, range(first, end := end + real), True))
        return sights
