"""The layers of the Llama-like decoders."""

from triptych.runners.kernels.interface import Norm
from triptych.runners.layers.attention import SelfAttention
from triptych.runners.layers.decoder import Sublayer
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.delta import GatedDelta
from triptych.runners.layers.feed_forward import Experts, FeedForward
from triptych.runners.weights import Weights


def layer_norms(config: DecoderConfig, weights: Weights) -> list[Norm]:
    names = ("input_layernorm", "post_attention_layernorm")
    return [weights.norm(name, config.epsilon, config.norm_offset) for name in names]


def llama_layer(config: DecoderConfig, weights: Weights) -> list[Sublayer]:
    """The layer's tensors say which kinds of sublayer it has."""
    first, second = layer_norms(config, weights)
    mixer: Sublayer
    if "linear_attn.A_log" in weights:
        mixer = GatedDelta(config, weights.at("linear_attn"), first)
    else:
        mixer = SelfAttention(config, weights.at("self_attn"), first, config.gated_attention)
    kind = Experts if weights.has_linear("mlp.gate") else FeedForward
    return [mixer, kind(config, weights.at("mlp"), second)]
