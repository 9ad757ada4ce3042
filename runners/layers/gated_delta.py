"""The gated delta layer, whose recurrent state takes one slot for a sequence of any length."""

from triptych.runners.backends.interface import GatedDeltaRule, Norm, Program
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.layers.cached_layer import CachedLayer, LayerSpec
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace


class GatedDeltaNet(CachedLayer):
    """Linear attention, replicated on every rank so that a slot is the same at any degree."""

    row_local = False

    def __init__(self, config: DecoderConfig, weights: WeightLoader, norm: Norm) -> None:
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, heads, key_dim, value_dim = (config.raw[f"linear_{size}"] for size in sizes)
        values = heads * value_dim
        taps = config.raw["linear_conv_kernel_dim"]
        channels = 2 * key_heads * key_dim + values
        outputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
        shapes = {f"in_proj_{name}": (rows, config.hidden) for name, rows in outputs.items()}
        self._in = weights.linear(shapes, norm)
        self._out = weights.linear({"out_proj": (config.hidden, values)})
        conv = weights.float32("conv1d.weight", channels, 1, taps)[:, 0].T.contiguous()
        rates = -weights.float32("A_log", heads).exp()
        bias = weights.float32("dt_bias", heads)
        o_norm = weights.norm("norm", value_dim, config.epsilon)
        self.delta = GatedDeltaRule(key_heads, heads, key_dim, value_dim, conv, rates, bias, o_norm)

    @property
    def spec(self) -> LayerSpec:
        return LayerSpec(KvKind.RECURRENT, (sum(self.delta.slot_widths),))

    def record(self, program: Program, workspace: Workspace) -> None:
        caches = workspace.caches
        projected = workspace.buffer("delta_in", self._in.outputs)
        attended = workspace.buffer("delta_out", self.delta.widths[1])
        program.linear(workspace.hidden, self._in, projected)
        program.delta(projected, self.delta, caches.batch, caches.states[:, self.index], attended)
        program.linear(attended, self._out, workspace.hidden, add=workspace.hidden)
