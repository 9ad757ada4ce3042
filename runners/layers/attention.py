"""A decoder's attention: to its own sequence, or to an encoder's embeddings."""

from triptych.runners.backends.interface import Attention, Heads, Norm, Program, Scale
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.layers.cached_layer import CachedLayer, LayerSpec
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace
from triptych.runners.loading.shard import MatrixSlice


class KvLayer(CachedLayer):
    """A layer that keeps KV of its own sequence."""

    windowed = False
    heads: Heads  # This rank's.
    all_heads: Heads  # Those of all ranks together.

    @property
    def spec(self) -> LayerSpec:
        kind = KvKind.WINDOW if self.windowed else KvKind.FULL
        return LayerSpec(kind, (self.heads.kv, self.heads.dim), self.all_heads)


class AttentionBase:
    """This rank's heads, output projection and QK norms, which every kind of attention has."""

    row_local = False

    def __init__(self, config: DecoderConfig, weights: WeightLoader) -> None:
        dim = config.head_dim
        hidden = config.hidden
        queries, kv = weights.shard.heads(config.heads, config.kv_heads)
        self.heads = Heads(len(queries), len(kv), dim)
        self._width = len(queries) * dim
        self.all_heads = Heads(config.heads, config.kv_heads, dim)
        self._q_slice = weights.shard.column_parallel(config.heads * dim, hidden)
        kv_rows = range(kv.start * dim, kv.stop * dim)
        kv_slice = MatrixSlice((config.kv_heads * dim, hidden), kv_rows, range(hidden))
        self._kv_slices = {"k_proj": kv_slice, "v_proj": kv_slice}
        out = "out_proj" if weights.has_linear("out_proj") else "o_proj"
        self._out = weights.linear({out: weights.shard.row_parallel(hidden, config.heads * dim)})
        self._q_norm, self._k_norm = (
            weights.norm(name, dim, config.epsilon, config.norm_offset)
            if f"{name}.weight" in weights
            else None
            for name in ("q_norm", "k_norm")
        )


class SelfAttention(AttentionBase, KvLayer):
    """Causal attention to the paged KV of a token's own sequence."""

    def __init__(self, config: DecoderConfig, weights: WeightLoader, norm: Norm) -> None:
        super().__init__(config, weights)
        self._rotary_dim = config.rotary_dim
        self._gate = None
        self.windowed = bool(config.window)
        queries = self._q_slice
        dim = config.head_dim
        if config.gated_attention:  # In q_proj, each head's rows precede those of its output gate.
            rows = [row + row // dim * dim for row in queries.rows]
            queries = MatrixSlice((2 * config.heads * dim, config.hidden), rows, queries.columns)
            gates = queries._replace(rows=[row + dim for row in rows])
            self._gate = weights.linear({"q_proj": gates}, norm)
        self._qkv = weights.linear({"q_proj": queries} | self._kv_slices, norm)

    def record(self, program: Program, workspace: Workspace) -> None:
        qkv = workspace.buffer("qkv", self._qkv.outputs)
        attended = workspace.buffer("attended", self._width)
        rotation = workspace.input("rotation", self._rotary_dim) if self._rotary_dim else None
        paged = workspace.caches.paged(self.windowed, self.index)
        attention = Attention(self.heads, *paged, rotation, self._q_norm, self._k_norm)
        program.linear(workspace.hidden, self._qkv, qkv)
        program.attention(qkv, attention, attended)
        if self._gate:
            gate = workspace.buffer("gate", self._width)
            program.linear(workspace.hidden, self._gate, gate)
            program.scale(attended, Scale(gate=gate, sigmoid=True), attended)
        workspace.add_to_hidden(program, attended, self._out)


class CrossAttention(AttentionBase, CachedLayer):
    """Attention to the stored keys and values of a request's media, scaled by any `factor`."""

    queries_buffer = "queries"  # A layer with a name of its own here keeps its queries past a step.

    def __init__(
        self, config: DecoderConfig, weights: WeightLoader, norm: Norm, factor: float | None = None
    ) -> None:
        super().__init__(config, weights)
        self._scale = None if factor is None else Scale(factor)
        self._query = weights.linear({"q_proj": self._q_slice}, norm)
        self._key_value = weights.linear(self._kv_slices)

    @property
    def spec(self) -> LayerSpec:
        return LayerSpec(KvKind.CROSS, (self.heads.kv, self.heads.dim), self.all_heads)

    def record_cross_kv(self, program: Program, workspace: Workspace) -> None:
        """Stores the keys and values of the embeddings in `hidden`."""
        kv = workspace.buffer("kv", self._key_value.outputs)
        heads = Heads(0, self.heads.kv, self.heads.dim)
        pages = workspace.caches.cross_pages(self.index)
        program.linear(workspace.hidden, self._key_value, kv)
        attention = Attention(heads, workspace.caches.cross_batch, pages, key_norm=self._k_norm)
        program.attention(kv, attention, None)

    def record(self, program: Program, workspace: Workspace) -> None:
        queries = workspace.buffer(self.queries_buffer, self._width)
        attended = workspace.buffer("attended", self._width)
        batch = workspace.caches.cross_batch
        pages = workspace.caches.cross_pages(self.index)
        attention = Attention(self.heads, batch, pages, query_norm=self._q_norm, stores=False)
        program.linear(workspace.hidden, self._query, queries)
        program.attention(queries, attention, attended)
        workspace.add_to_hidden(program, attended, self._out, self._scale)
