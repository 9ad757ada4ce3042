"""A decoder's feed-forward networks: one, or a mixture of experts."""

from torch import Tensor

from triptych.runners.kernels.interface import (
    Activation,
    Mixture,
    Norm,
    Program,
    Projection,
    Scale,
)
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.workspace import Workspace
from triptych.runners.weights import Weights


class FeedForward:
    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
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

    def record(self, program: Program, work: Workspace) -> None:
        inner = work.buffer("inner", self._up.outputs)
        scale = None if self._factor is None else Scale(self._factor, work.input("sees_media", 1))
        program.linear(work.hidden, self._up, inner)
        work.add_to_hidden(program, inner, self._down, scale)


class Experts:
    """Each rank has a part of every expert."""

    row_local = True

    def __init__(self, config: DecoderConfig, weights: Weights, norm: Norm) -> None:
        self._norm, self._router = norm, weights.linear("gate", sensitive=True)
        inner = config.raw["moe_intermediate_size"]
        read = _fused_expert if "experts.down_proj" in weights else _expert
        experts = (read(weights.at("experts"), i, inner) for i in range(self._router.outputs))
        self._mixture = Mixture(
            weights.kernels.pack_experts(list(experts)),
            config.raw["num_experts_per_tok"],
            config.raw.get("norm_topk_prob", False),
        )

    def record(self, program: Program, work: Workspace) -> None:
        hidden, logits = work.hidden, work.buffer("router", self._router.outputs)
        program.normalise(hidden, self._norm, normed := work.buffer("normed", hidden.shape[1]))
        program.linear(normed, self._router, logits)
        if not work.leads:  # The residual must enter the sum only once.
            program.scale(hidden, Scale(0.0), hidden)
        program.mixture(normed, logits, self._mixture, hidden)
        work.add_up_hidden(program)


def _expert(weights: Weights, index: int, inner: int) -> tuple[Projection, Projection]:
    weights, own = weights.at(str(index)), weights.shard.of(inner)
    up = weights.projection({"gate_proj": own, "up_proj": own}, None, Activation.SWIGLU)
    return up, weights.projection("down_proj", columns=own)


def _fused_expert(weights: Weights, index: int, inner: int) -> tuple[Projection, Projection]:
    up, down = (weights.read(name).shape for name in ("gate_up_proj", "down_proj"))
    turned = (up[1], down[2]) != (2 * inner, inner)  # As Qwen publishes them.
    own, width = weights.shard.of(inner), range(up[1] if turned else up[2])

    def view(experts: Tensor) -> Tensor:
        return experts[index].T if turned else experts[index]

    halves = weights.cut("gate_up_proj", view, [*own, *(row + inner for row in own)], width)
    back = weights.cut("down_proj", view, width, own)
    return Projection(halves, activation=Activation.SWIGLU), Projection(back)
