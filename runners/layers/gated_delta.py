"""A gated delta layer, whose state is one slot a sequence however long that is."""

from triptych.runners.backends.interface import GatedDeltaRule, Norm, Program
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class GatedDeltaNet:
    """Every rank has all of it, so a slot is the same under any tensor parallelism."""

    row_local = False

    def __init__(self, config: DecoderConfig, weights: WeightLoader, norm: Norm) -> None:
        self.index = 0  # The decoder numbers its recurrent layers.
        self._in = weights.linear("in_proj_qkv in_proj_z in_proj_b in_proj_a", norm)
        self._out = weights.linear("out_proj")
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, heads, key_dim, value_dim = (config.raw[f"linear_{size}"] for size in sizes)
        self.delta = GatedDeltaRule(
            key_heads,
            heads,
            key_dim,
            value_dim,
            filter=weights.floats("conv1d.weight")[:, 0].T.contiguous(),
            rates=-weights.floats("A_log").exp(),
            step_bias=weights.floats("dt_bias"),
            norm=weights.norm("norm", config.epsilon),
        )

    def record(self, program: Program, workspace: Workspace) -> None:
        mixed, caches = workspace.buffer("mixed", self._in.outputs), workspace.caches
        recalled = workspace.buffer("recalled", self.delta.widths[1])
        program.linear(workspace.hidden, self._in, mixed)
        program.delta(mixed, self.delta, caches.batch, caches.states[:, self.index], recalled)
        program.linear(recalled, self._out, workspace.hidden, add=workspace.hidden)
