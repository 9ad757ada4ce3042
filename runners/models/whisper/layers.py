"""Whisper's decoder layers, and its learned positions."""

from collections.abc import Sequence

from triptych.runners.interface.request import ScheduledSequence
from triptych.runners.layers.attention import CrossAttention, SelfAttention
from triptych.runners.layers.cross_attention_state import CrossAttentionState
from triptych.runners.layers.decoder import Sublayer
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.feed_forward import FeedForward
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.layers.workspace import Workspace


def whisper_layer(config: DecoderConfig, weights: WeightLoader) -> list[Sublayer]:
    names = ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm")
    first, second, third = (weights.norm(name, config.hidden, config.epsilon) for name in names)
    return [
        SelfAttention(config, weights.at("self_attn"), first),
        CrossAttention(config, weights.at("encoder_attn"), second),
        FeedForward(config, weights, third, "fc1 fc2", activation_named(config.raw["activation"])),
    ]


class WhisperState(CrossAttentionState):
    """Adds learned position embeddings to the tokens, in place of RoPE."""

    def __init__(self, config: DecoderConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights, config.layers, config.layers)
        name = f"{config.prefix}.embed_positions.weight"
        self._positions = weights.float32(name, config.max_positions, config.hidden)

    def fill_positions(
        self, seqs: Sequence[ScheduledSequence], rows: int, workspace: Workspace
    ) -> None:
        positions = self.kernels.integers(workspace.caches.batch.positions[:rows])
        workspace.hidden[:rows] += self._positions.index_select(0, positions)
