"""Gemma's decoder layers, in which each sublayer's result is normalised before it is added."""

from dataclasses import replace

from triptych.runners.backends.interface import (
    Activation,
    Attention,
    FusedMoe,
    Norm,
    Program,
    Scale,
)
from triptych.runners.layers.attention import AttentionBase, KvLayer
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.feed_forward import FeedForward, load_experts
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Sublayer, Workspace
from triptych.runners.loading.shard import MatrixSlice
from triptych.runners.models.gemma.family import Gemma3Text, Gemma4Text

GEGLU = Activation.GEGLU_TANH


def rotation_input(config: DecoderConfig) -> str:
    return "window rotation" if config.window else "rotation"


def _norm(config: DecoderConfig, weights: WeightLoader, name: str) -> Norm:
    return weights.norm(name, config.hidden, config.epsilon, config.norm_offset)


def gemma3_layer(family: Gemma3Text, index: int, weights: WeightLoader) -> list[Sublayer]:
    config = family.layer_configs[index]
    scale = config.raw["query_pre_attn_scalar"] ** -0.5
    return [GemmaAttention(config, weights, scale), _feed_forward(config, weights)]


def gemma4_layer(family: Gemma4Text, index: int, weights: WeightLoader) -> list[Sublayer]:
    configs = family.layer_configs
    config = configs[index]
    storing = len(configs) - configs[index].raw["num_kv_shared_layers"]
    sublayers: list[Sublayer]
    if index < storing:
        sublayers = [GemmaAttention(config, weights, 1.0, normalizes_values=True)]
    else:
        alike = sum(other.window == config.window for other in configs[:storing])
        sublayers = [SharedKvAttention(config, weights, 1.0, source=alike - 1)]
        config = replace(
            config, intermediate=config.intermediate * (1 + config.raw["use_double_wide_mlp"])
        )
    sublayers.append(
        Gemma4Moe(config, weights)
        if config.raw["enable_moe_block"]
        else _feed_forward(config, weights)
    )
    if config.raw["hidden_size_per_layer_input"]:
        sublayers.append(PerLayerInput(config, index, weights))
    return [*sublayers, LayerScale(float(weights.read("layer_scalar", 1)))]


def _feed_forward(config: DecoderConfig, weights: WeightLoader) -> FeedForward:
    first, second = (
        _norm(config, weights, f"{when}_feedforward_layernorm") for when in ("pre", "post")
    )
    return FeedForward(config, weights.at("mlp"), first, activation=GEGLU, post_norm=second)


class SharedKvAttention(AttentionBase):
    """Attention to the KV of an earlier layer, which is the `source`th of its kind."""

    def __init__(
        self, config: DecoderConfig, weights: WeightLoader, scale: float, source: int = 0
    ) -> None:
        attention = weights.at("self_attn")
        super().__init__(config, attention)
        assert self._q_norm
        self._config = config
        self.index = source
        self.row_local = weights.kernels.reads_picked_batches and not isinstance(self, KvLayer)
        self.windowed = bool(config.window)
        # The kernels divide scores by the root of head_dim, so the queries' gain makes up the rest.
        self._q_norm = replace(self._q_norm, gain=self._q_norm.gain * scale * config.head_dim**0.5)
        self._post_norm = _norm(config, weights, "post_attention_layernorm")
        self._in = attention.linear(self._projected(), _norm(config, weights, "input_layernorm"))
        self._v_norm: Norm | None = None

    def _projected(self) -> dict[str, MatrixSlice]:
        return {"q_proj": self._q_slice}

    def record(self, program: Program, workspace: Workspace) -> None:
        qkv = workspace.buffer("qkv", self._in.outputs)
        attended = workspace.buffer("attended", self._width)
        attention = Attention(
            self.heads,
            *workspace.caches.paged(self.windowed, self.index),
            workspace.input(rotation_input(self._config), self._config.rotary_dim),
            self._q_norm,
            self._k_norm,
            stores=isinstance(self, KvLayer),
            value_norm=self._v_norm,
        )
        program.linear(workspace.hidden, self._in, qkv)
        program.attention(qkv, attention, attended)
        workspace.add_normalized(program, attended, self._out, self._post_norm)


class GemmaAttention(SharedKvAttention, KvLayer):
    """Attention that keeps KV of its own."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: WeightLoader,
        scale: float,
        normalizes_values: bool = False,
    ) -> None:
        super().__init__(config, weights, scale)
        if normalizes_values:
            self._v_norm = Norm.without_gain(
                config.head_dim, config.epsilon, weights.kernels.device
            )

    def _projected(self) -> dict[str, MatrixSlice]:
        slices = self._kv_slices
        if self._config.raw.get("attention_k_eq_v") and not self.windowed:
            keys = slices["k_proj"]  # The same rows give the values too.
            slices = {"k_proj": keys._replace(rows=[*keys.rows] * 2)}
        return {"q_proj": self._q_slice} | slices


class Gemma4Moe:
    """A dense MLP and a mixture of experts side by side, each between norms of its own."""

    row_local = True

    def __init__(self, config: DecoderConfig, weights: WeightLoader) -> None:
        names = ("pre_feedforward_layernorm", "pre_feedforward_layernorm_2")
        dense_norm, self._experts_norm = (_norm(config, weights, name) for name in names)
        self._dense = FeedForward(config, weights.at("mlp"), dense_norm, activation=GEGLU)
        self._post_norms = [
            _norm(config, weights, f"post_feedforward_layernorm{end}") for end in ("_1", "_2", "")
        ]
        router = weights.at("router")
        count = config.raw["num_experts"]
        self._router_norm = Norm(
            router.float32("scale", config.hidden) * config.hidden**-0.5, config.epsilon
        )
        self._router = router.sensitive_linear("proj", count, config.hidden)
        experts = load_experts(config, weights.at("experts"), count, GEGLU)
        self._moe = FusedMoe(
            experts, config.raw["top_k_experts"], True, router.float32("per_expert_scale", count)
        )

    def record(self, program: Program, workspace: Workspace) -> None:
        hidden = workspace.hidden
        logits = workspace.buffer("router", self._router.outputs)
        normed, dense, mixed, zeros = (
            workspace.buffer(name, hidden.shape[1])
            for name in ("normed", "update", "mixed", "zeros")
        )
        self._dense.record_apart(program, workspace, dense)
        program.normalize(hidden, self._router_norm, normed)
        program.linear(normed, self._router, logits)
        program.normalize(hidden, self._experts_norm, normed)
        program.scale(zeros, Scale(), mixed)
        program.fused_moe(normed, logits, self._moe, mixed)
        for part, norm in zip((dense, mixed), self._post_norms, strict=False):
            workspace.all_reduce(program, part)
            program.normalize(part, norm, part)
        program.scale(mixed, Scale(), dense, add=dense)
        program.normalize(dense, self._post_norms[-1], dense)
        program.scale(dense, Scale(), hidden, add=hidden)


class PerLayerInput:
    """Adds a layer's own small embedding of each token, gated by the hidden state.

    That embedding mixes the input f"layer {index}" with a projection of the input "embeddings".
    Every rank computes all of it.
    """

    def __init__(self, config: DecoderConfig, index: int, weights: WeightLoader) -> None:
        self.row_local = weights.kernels.reads_picked_batches  # Only then do its copies pay.
        model = weights.from_root(config.prefix)
        self._name = f"layer {index}"
        width = config.raw["hidden_size_per_layer_input"]
        hidden = config.hidden
        own = MatrixSlice(
            (config.layers * width, hidden),
            range(index * width, (index + 1) * width),
            range(hidden),
        )
        self._project = model.linear({"per_layer_model_projection": own})
        # The projection is to be divided by the root of `hidden`, which only the epsilon notices.
        norm = model.norm("per_layer_projection_norm", width, config.epsilon * hidden)
        self._norm = replace(norm, gain=norm.gain * 0.5**0.5)
        self._gate = weights.linear(
            {"per_layer_input_gate": (width, hidden)}, None, Activation.GELU_TANH
        )
        self._out = weights.linear({"per_layer_projection": (hidden, width)})
        self._post_norm = _norm(config, weights, "post_per_layer_input_norm")

    def record(self, program: Program, workspace: Workspace) -> None:
        hidden = workspace.hidden
        width = self._gate.outputs
        mixed = workspace.buffer("mixed", width)
        gate = workspace.buffer("gate", width)
        program.linear(workspace.input("embeddings", hidden.shape[1]), self._project, mixed)
        program.normalize(mixed, self._norm, mixed)
        program.scale(
            workspace.input(self._name, width), Scale((width / 2) ** 0.5), mixed, add=mixed
        )
        program.linear(hidden, self._gate, gate)
        program.scale(mixed, Scale(gate=gate), mixed)
        update = workspace.buffer("update", hidden.shape[1])
        program.linear(mixed, self._out, update)
        program.normalize(update, self._post_norm, update)
        program.scale(update, Scale(), hidden, add=hidden)


class LayerScale:
    row_local = True

    def __init__(self, factor: float) -> None:
        self._scale = Scale(factor)

    def record(self, program: Program, workspace: Workspace) -> None:
        program.scale(workspace.hidden, self._scale, workspace.hidden)
