"""The layers of the Llama-like decoders."""

from triptych.runners.backends.interface import Norm
from triptych.runners.layers.attention import SelfAttention
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.feed_forward import FeedForward, SparseMoe
from triptych.runners.layers.gated_delta import GatedDeltaNet
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Sublayer
from triptych.runners.models.llama.family import Llama


def layer_norms(config: DecoderConfig, weights: WeightLoader) -> list[Norm]:
    names = ("input_layernorm", "post_attention_layernorm")
    return [weights.norm(name, config.hidden, config.epsilon, config.norm_offset) for name in names]


def load_layer(family: Llama, index: int, weights: WeightLoader) -> list[Sublayer]:
    return llama_layer(family.decoder.for_layer(index), weights)


def llama_layer(config: DecoderConfig, weights: WeightLoader) -> list[Sublayer]:
    """Loads one layer, whose tensors show which kinds of attention and MLP it has."""
    first, second = layer_norms(config, weights)
    mixer: Sublayer
    if "linear_attn.A_log" in weights:
        mixer = GatedDeltaNet(config, weights.at("linear_attn"), first)
    else:
        mixer = SelfAttention(config, weights.at("self_attn"), first)
    kind = SparseMoe if weights.has_linear("mlp.gate") else FeedForward
    return [mixer, kind(config, weights.at("mlp"), second)]
