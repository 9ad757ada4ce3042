"""A decoder's feed-forward networks: one, or a mixture of experts."""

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
    ) -> None:
        """With a `factor`, the output is multiplied by it and by the input "sees_media"."""
        *ups, down = names.split()
        up_slice = weights.shard.column_parallel(config.intermediate, config.hidden)
        down_slice = weights.shard.row_parallel(config.hidden, config.intermediate)
        self._up = weights.linear(dict.fromkeys(ups, up_slice), norm, activation)
        self._down, self._factor = weights.linear({down: down_slice}), factor
        self.row_local = factor is None

    def record(self, program: Program, workspace: Workspace) -> None:
        inner, factor = workspace.buffer("inner", self._up.outputs), self._factor
        scale = None if factor is None else Scale(factor, workspace.input("sees_media", 1))
        program.linear(workspace.hidden, self._up, inner)
        workspace.add_to_hidden(program, inner, self._down, scale)
        program.discard(inner)


class SparseMoe:
    """A mixture of experts. Each rank has a part of every expert."""

    row_local = True

    def __init__(self, config: DecoderConfig, weights: WeightLoader, norm: Norm) -> None:
        count = config.raw["num_local_experts"]
        self._norm, self._router = norm, weights.sensitive_linear("gate", count, config.hidden)
        experts = [_load_expert(config, weights.at("experts"), index) for index in range(count)]
        top_k = config.raw["num_experts_per_tok"]
        renormalize = config.raw.get("norm_topk_prob", False)
        self._moe = backend.FusedMoe(weights.kernels.pack_experts(experts), top_k, renormalize)

    def record(self, program: Program, workspace: Workspace) -> None:
        hidden, logits = workspace.hidden, workspace.buffer("router", self._router.outputs)
        program.normalize(hidden, self._norm, normed := workspace.buffer("normed", hidden.shape[1]))
        program.linear(normed, self._router, logits)
        if not workspace.is_leader:  # The residual must enter the sum only once.
            program.scale(hidden, Scale(0.0), hidden)
        program.fused_moe(normed, logits, self._moe, hidden)
        workspace.all_reduce_hidden(program)


def _load_expert(
    config: DecoderConfig, weights: WeightLoader, index: int
) -> tuple[Projection, Projection]:
    """Returns an expert's up and down projections, from its own modules or from fused tensors."""
    count, inner = config.raw["num_local_experts"], config.raw["moe_intermediate_size"]
    up = weights.shard.column_parallel(inner, config.hidden)
    down = weights.shard.row_parallel(config.hidden, inner)
    if "down_proj" not in weights:
        expert = weights.at(str(index))
        gate_up = expert.projection({"gate_proj": up, "up_proj": up}, None, Activation.SWIGLU)
        return gate_up, expert.projection({"down_proj": down})
    rows = [*up.rows, *(row + inner for row in up.rows)]
    up = up._replace(shape=(2 * inner, config.hidden), rows=rows)
    up_weight = weights.read_fused_expert("gate_up_proj", up, index, count)
    down_weight = weights.read_fused_expert("down_proj", down, index, count)
    return Projection(up_weight, activation=Activation.SWIGLU), Projection(down_weight)
