"""A decoder's feed-forward networks: one, or a mixture of experts."""

from dataclasses import replace

from torch import Tensor

from triptych.runners.backends import interface as backend
from triptych.runners.backends.interface import Activation, Norm, Program, Projection, Scale
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class FeedForward:
    """A dense MLP. Each rank has a part of its intermediate features."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: WeightLoader,
        norm: Norm,
        names: str = "gate_proj up_proj down_proj",
        activation: Activation = Activation.SWIGLU,
        factor: float | None = None,
        post_norm: Norm | None = None,
    ) -> None:
        """With a `factor`, the output is multiplied by it and by the input "sees_media"."""
        *ups, down = names.split()
        up_slice = weights.shard.column_parallel(config.intermediate, config.hidden)
        down_slice = weights.shard.row_parallel(config.hidden, config.intermediate)
        self._up = weights.linear(dict.fromkeys(ups, up_slice), norm, activation)
        self._down = weights.linear({down: down_slice})
        self._factor = factor
        self.row_local = factor is None
        self._post_norm = post_norm

    def record(self, program: Program, workspace: Workspace) -> None:
        inner = workspace.buffer("inner", self._up.outputs)
        factor = self._factor
        scale = None if factor is None else Scale(factor, workspace.input("sees_media", 1))
        program.linear(workspace.hidden, self._up, inner)
        if self._post_norm:
            workspace.add_normalized(program, inner, self._down, self._post_norm)
        else:
            workspace.add_to_hidden(program, inner, self._down, scale)
            program.discard(inner)

    def record_apart(self, program: Program, workspace: Workspace, out: Tensor) -> None:
        """Records only this rank's share of the update, into `out`."""
        program.linear(
            workspace.hidden, self._up, inner := workspace.buffer("inner", self._up.outputs)
        )
        program.linear(inner, self._down, out)
        program.discard(inner)


class SparseMoe:
    """A mixture of experts, and perhaps a shared one. Each rank has a part of every expert."""

    row_local = True

    def __init__(self, config: DecoderConfig, weights: WeightLoader, norm: Norm) -> None:
        count = config.raw.get("num_local_experts") or config.raw["num_experts"]
        self._norm = norm
        self._router = weights.sensitive_linear("gate", count, config.hidden)
        experts = load_experts(config, weights.at("experts"), count, Activation.SWIGLU)
        renormalize = config.raw.get("norm_topk_prob", False)
        self._moe = backend.FusedMoe(experts, config.raw["num_experts_per_tok"], renormalize)
        self._shared: FeedForward | None = None
        if width := config.raw.get("shared_expert_intermediate_size"):
            shared = replace(config, intermediate=width)
            self._shared = FeedForward(shared, weights.at("shared_expert"), norm)
            self._shared_gate = weights.sensitive_linear("shared_expert_gate", 1, config.hidden)

    def record(self, program: Program, workspace: Workspace) -> None:
        hidden = workspace.hidden
        logits = workspace.buffer("router", self._router.outputs)
        program.normalize(hidden, self._norm, normed := workspace.buffer("normed", hidden.shape[1]))
        program.linear(normed, self._router, logits)
        residual = hidden if workspace.is_leader else None  # It must enter the sum only once.
        if self._shared:
            update = workspace.buffer("update", hidden.shape[1])
            gate = workspace.buffer("gate", 1)
            self._shared.record_apart(program, workspace, update)
            program.linear(normed, self._shared_gate, gate)
            program.scale(update, Scale(gate=gate, sigmoid=True), hidden, add=residual)
        elif residual is None:
            program.scale(hidden, Scale(0.0), hidden)
        program.fused_moe(normed, logits, self._moe, hidden)
        workspace.all_reduce(program, hidden)


def load_experts(
    config: DecoderConfig, weights: WeightLoader, count: int, activation: Activation
) -> object:
    """Packs experts for FusedMoe, from modules of their own or from tensors that stack them."""
    inner = config.raw["moe_intermediate_size"]
    up = weights.shard.column_parallel(inner, config.hidden)
    down = weights.shard.row_parallel(config.hidden, inner)
    rows = [*up.rows, *(row + inner for row in up.rows)]
    stacked_up = up._replace(shape=(2 * inner, config.hidden), rows=rows)

    def load(index: int) -> tuple[Projection, Projection]:
        if "down_proj" not in weights:
            expert = weights.at(str(index))
            gate_up = expert.projection({"gate_proj": up, "up_proj": up}, None, activation)
            return gate_up, expert.projection({"down_proj": down})
        up_weight = weights.read_fused_expert("gate_up_proj", stacked_up, index, count)
        down_weight = weights.read_fused_expert("down_proj", down, index, count)
        return Projection(up_weight, activation=activation), Projection(down_weight)

    return weights.kernels.pack_experts(list(map(load, range(count))))
