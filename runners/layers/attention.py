"""A decoder's attention: to its own sequence, or to an encoder's embeddings."""

from typing import Any

from triptych.runners.backends.interface import Attention, Heads, Norm, Program, Scale
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace
from triptych.runners.loading.shard import head_features


class _Heads:
    """This rank's heads, and what both kinds of attention have."""

    row_local = False

    def __init__(self, config: DecoderConfig, weights: WeightLoader) -> None:
        queries, kv = weights.shard.heads(config.heads, config.kv_heads)
        self.heads = Heads(len(queries), len(kv), config.head_dim)
        self._queries = head_features(queries, config.head_dim)
        self._kv = dict.fromkeys(("k_proj", "v_proj"), head_features(kv, config.head_dim))
        out = "out_proj" if weights.has_linear("out_proj") else "o_proj"
        self._out = weights.linear(out, columns=self._queries)
        self._norms = [
            weights.norm(name, config.epsilon, config.norm_offset)
            if f"{name}.weight" in weights
            else None
            for name in ("q_norm", "k_norm")
        ]


class SelfAttention(_Heads):
    def __init__(
        self, config: DecoderConfig, weights: WeightLoader, norm: Norm, gated: bool = False
    ) -> None:
        """If `gated`, each head's rows of q_proj are followed by those of a gate on its result."""
        super().__init__(config, weights)
        self.index, self._rotary_dim = 0, config.rotary_dim  # The decoder numbers its layers of KV.
        queries: Any = self._queries
        self._gate = None
        if gated:
            queries = [row + row // config.head_dim * config.head_dim for row in queries]
            self._gate = weights.linear(
                {"q_proj": [row + config.head_dim for row in queries]}, norm
            )
        self._qkv = weights.linear({"q_proj": queries} | self._kv, norm)

    def record(self, program: Program, workspace: Workspace) -> None:
        qkv, caches = workspace.buffer("qkv", self._qkv.outputs), workspace.caches
        attended = workspace.buffer("attended", len(self._queries))
        rotation = workspace.input("rotation", self._rotary_dim) if self._rotary_dim else None
        pages, (query_norm, key_norm) = caches.kv.pages[:, self.index], self._norms
        attention = Attention(self.heads, caches.batch, pages, rotation, query_norm, key_norm)
        program.linear(workspace.hidden, self._qkv, qkv)
        program.attention(qkv, attention, attended)
        if self._gate:
            gate = workspace.buffer("gate", len(self._queries))
            program.linear(workspace.hidden, self._gate, gate)
            program.scale(attended, Scale(gate=gate, sigmoid=True), attended)
        workspace.add_to_hidden(program, attended, self._out)


class CrossAttention(_Heads):
    def __init__(
        self, config: DecoderConfig, weights: WeightLoader, norm: Norm, factor: float | None = None
    ) -> None:
        super().__init__(config, weights)
        self.index, self._scale = 0, None if factor is None else Scale(factor)
        self._query = weights.linear({"q_proj": self._queries}, norm)
        self._key_value = weights.linear(self._kv)

    def record_cross_kv(self, program: Program, workspace: Workspace) -> None:
        """Stores the keys and values of the embeddings in `hidden`."""
        kv, caches = workspace.buffer("kv", self._key_value.outputs), workspace.caches
        heads, pages = Heads(0, self.heads.kv, self.heads.dim), caches.kv.cross_pages(self.index)
        program.linear(workspace.hidden, self._key_value, kv)
        program.attention(
            kv, Attention(heads, caches.cross_batch, pages, key_norm=self._norms[1]), None
        )

    def record(self, program: Program, workspace: Workspace) -> None:
        queries, attended = (
            workspace.buffer(n, len(self._queries)) for n in ("queries", "attended")
        )
        batch, pages = workspace.caches.cross_batch, workspace.caches.kv.cross_pages(self.index)
        attention = Attention(self.heads, batch, pages, query_norm=self._norms[0], stores=False)
        program.linear(workspace.hidden, self._query, queries)
        program.attention(queries, attention, attended)
        workspace.add_to_hidden(program, attended, self._out, self._scale)
