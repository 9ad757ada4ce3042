"""The shape of a Llama-like decoder, read from its config. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Any

from triptych.runners.interface.errors import UnsupportedVariantError
from triptych.runners.interface.request import AttentionWindow

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class PoolingHead:
    """What follows the last norm in place of an LM head, in a model that generates nothing."""

    width: int
    module: str = ""  # A linear module. With none, the output is the hidden state itself.


@dataclass(frozen=True)
class DecoderConfig:
    """The sizes and RoPE settings of a decoder, under the same names for every family."""

    prefix: str  # The decoder's tensor names start with this.
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    epsilon: float
    rope: dict[str, Any]
    rotary_dim: int
    raw: dict[str, Any]  # The config with its defaults, for keys that only some families have.
    norm_offset: float = 0.0  # Added to the norms' gains.
    gated_attention: bool = False
    extra_embeddings: int = 0  # The embedding table's rows beyond `vocab_size`.
    window: AttentionWindow | None = None
    windowed_layers: frozenset[int] = frozenset()
    bidirectional_tokens: int = 0  # The most in a unit whose tokens attend to each other both ways.
    bidirectional_in_full_layers: bool = True  # Or else only in windowed ones.
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    pooling_head: PoolingHead | None = None

    @classmethod
    def read(cls, config: dict[str, Any], prefix: str, activation: str = "silu") -> "DecoderConfig":
        """Reads a decoder's part of WeightLayout.config."""
        c = {key: value for key, value in config.items() if value is not None}
        # transformers 4, which Neuron's SDK needs, has rope_theta and rope_scaling instead.
        rope = {"rope_theta": c.get("rope_theta")} | c.get(
            "rope_parameters", c.get("rope_scaling", {})
        )
        rope.setdefault("rope_type", rope.get("type", "default"))
        rope.setdefault("original_max_position_embeddings", c["max_position_embeddings"])
        if rope["rope_type"] == "mrope":
            rope["rope_type"] = "default"
        if rope.get("mscale"):
            raise UnsupportedVariantError("RoPE scaling with mscale is not supported")
        if rope["rope_type"] not in ROPE_TYPES:
            raise UnsupportedVariantError(
                f"RoPE scaling of type {rope['rope_type']!r} is not supported"
            )
        if c["hidden_act"] != activation:
            raise UnsupportedVariantError(
                f"a decoder with the activation {c['hidden_act']!r} is not supported"
            )
        positions = c["max_position_embeddings"]
        if rope["rope_type"] == "yarn":
            stretched = rope["factor"] * rope["original_max_position_embeddings"]
            positions = max(positions, int(stretched))
        kinds = c.get("layer_types", ["sliding_attention"] * c["num_hidden_layers"])
        sliding = frozenset(i for i, kind in enumerate(kinds) if kind == "sliding_attention")
        if not (c.get("use_sliding_window", True) and "sliding_window" in c):
            sliding = frozenset()
        head_dim = c.get("head_dim", c["hidden_size"] // c["num_attention_heads"])
        share = rope.get("partial_rotary_factor", c.get("partial_rotary_factor", 1))
        return cls(
            prefix,
            hidden=c["hidden_size"],
            intermediate=c.get("intermediate_size", 0),
            layers=c["num_hidden_layers"],
            heads=c["num_attention_heads"],
            kv_heads=c.get("num_key_value_heads", c["num_attention_heads"]),
            head_dim=head_dim,
            vocab_size=c["vocab_size"],
            max_positions=positions,
            epsilon=c["rms_norm_eps"],
            rope=rope,
            rotary_dim=head_dim if rope["rope_type"] == "proportional" else int(head_dim * share),
            raw=c,
            window=AttentionWindow(c["sliding_window"]) if sliding else None,
            windowed_layers=sliding,
        )

    def for_layer(self, index: int) -> "DecoderConfig":
        """Returns the config that one layer loads by, which has a window only if that layer has."""
        return self if index in self.windowed_layers else replace(self, window=None)

    @property
    def embedding_shape(self) -> tuple[int, int]:
        return self.vocab_size + self.extra_embeddings, self.hidden
