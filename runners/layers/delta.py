"""A gated delta layer, whose state is one slot a sequence however long that is."""

from triptych.runners.kernels.interface import Delta, Norm, Program
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.workspace import Workspace
from triptych.runners.weights import Weights


class GatedDelta:
    """Every rank has all of it, so a slot is the same under any tensor parallelism."""

    row_local = False

    def __init__(self, config: DecoderConfig, weights: Weights, norm: Norm) -> None:
        self.index = 0  # The decoder numbers its recurrent layers.
        self._in = weights.linear("in_proj_qkv in_proj_z in_proj_b in_proj_a", norm)
        self._out = weights.linear("out_proj")
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, heads, key_dim, value_dim = (config.raw[f"linear_{size}"] for size in sizes)
        self.delta = Delta(
            key_heads,
            heads,
            key_dim,
            value_dim,
            filter=weights.floats("conv1d.weight")[:, 0].T.contiguous(),
            rates=-weights.floats("A_log").exp(),
            step_bias=weights.floats("dt_bias"),
            norm=weights.norm("norm", config.epsilon),
        )

    def record(self, program: Program, work: Workspace) -> None:
        mixed, caches = work.buffer("mixed", self._in.outputs), work.caches
        recalled = work.buffer("recalled", self.delta.widths[1])
        program.linear(work.hidden, self._in, mixed)
        program.delta(mixed, self.delta, caches.batch, caches.states[:, self.index], recalled)
        program.linear(recalled, self._out, work.hidden, add=work.hidden)
