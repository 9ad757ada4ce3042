"""A decoder's feed-forward networks: one, or a mixture of experts."""

from torch import Tensor

from triptych.runners.backends.interface import (
    Activation,
    FusedMoe,
    Norm,
    Program,
    Projection,
    Scale,
)
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class FeedForward:
    def __init__(
        self,
        config: DecoderConfig,
        weights: WeightLoader,
        norm: Norm,
        names: str = "gate_proj up_proj down_proj",
        activation: Activation = Activation.SWIGLU,
        factor: float | None = None,
    ) -> None:
        """With a `factor`, its result is also multiplied by the input "sees_media"."""
        (*ups, down), own = names.split(), weights.shard.of(config.intermediate)
        self._up = weights.linear(dict.fromkeys(ups, own), norm, activation)
        self._down, self._factor = weights.linear(down, columns=own), factor
        self.row_local = factor is None

    def record(self, program: Program, workspace: Workspace) -> None:
        inner = workspace.buffer("inner", self._up.outputs)
        scale = (
            None if self._factor is None else Scale(self._factor, workspace.input("sees_media", 1))
        )
        program.linear(workspace.hidden, self._up, inner)
        workspace.add_to_hidden(program, inner, self._down, scale)


class SparseMoe:
    """Each rank has a part of every expert."""

    row_local = True

    def __init__(self, config: DecoderConfig, weights: WeightLoader, norm: Norm) -> None:
        self._norm, self._router = norm, weights.linear("gate", sensitive=True)
        inner = config.raw["moe_intermediate_size"]
        read = _fused_expert if "experts.down_proj" in weights else _expert
        experts = (read(weights.at("experts"), i, inner) for i in range(self._router.outputs))
        self._fused_moe = FusedMoe(
            weights.kernels.pack_experts(list(experts)),
            config.raw["num_experts_per_tok"],
            config.raw.get("norm_topk_prob", False),
        )

    def record(self, program: Program, workspace: Workspace) -> None:
        hidden, logits = workspace.hidden, workspace.buffer("router", self._router.outputs)
        program.normalize(hidden, self._norm, normed := workspace.buffer("normed", hidden.shape[1]))
        program.linear(normed, self._router, logits)
        if not workspace.is_leader:  # The residual must enter the sum only once.
            program.scale(hidden, Scale(0.0), hidden)
        program.fused_moe(normed, logits, self._fused_moe, hidden)
        workspace.all_reduce_hidden(program)


def _expert(weights: WeightLoader, index: int, inner: int) -> tuple[Projection, Projection]:
    weights, own = weights.at(str(index)), weights.shard.of(inner)
    up = weights.projection({"gate_proj": own, "up_proj": own}, None, Activation.SWIGLU)
    return up, weights.projection("down_proj", columns=own)


def _fused_expert(weights: WeightLoader, index: int, inner: int) -> tuple[Projection, Projection]:
    up, down = (weights.read(name).shape for name in ("gate_up_proj", "down_proj"))
    turned = (up[1], down[2]) != (2 * inner, inner)  # As Qwen publishes them.
    own, width = weights.shard.of(inner), range(up[1] if turned else up[2])

    def view(experts: Tensor) -> Tensor:
        return experts[index].T if turned else experts[index]

    halves = weights.read_slice("gate_up_proj", view, [*own, *(row + inner for row in own)], width)
    back = weights.read_slice("down_proj", view, width, own)
    return Projection(halves, activation=Activation.SWIGLU), Projection(back)
