"""Whisper's decoder layers, and its learned positions."""

import itertools

import torch
from torch import Tensor

from triptych.runners.backends.paged_kv import split_pages
from triptych.runners.interface.request_state import Requests, RequestState
from triptych.runners.layers.attention import CrossAttention, SelfAttention
from triptych.runners.layers.cross_attention_state import CrossAttentionState
from triptych.runners.layers.feed_forward import FeedForward
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.layers.workspace import Sublayer, Workspace
from triptych.runners.models.whisper.alignment import token_rows
from triptych.runners.models.whisper.family import Whisper


def whisper_layer(family: Whisper, index: int, weights: WeightLoader) -> list[Sublayer]:
    config = family.decoder
    names = ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm")
    first, second, third = (weights.norm(name, config.hidden, config.epsilon) for name in names)
    cross_attention = CrossAttention(config, weights.at("encoder_attn"), second)
    cross_attention.queries_buffer = f"queries {index}"  # WhisperState.align reads them.
    return [
        SelfAttention(config, weights.at("self_attn"), first),
        cross_attention,
        FeedForward(config, weights, third, "fc1 fc2", activation_named(config.raw["activation"])),
    ]


class WhisperState(CrossAttentionState):
    """Adds learned position embeddings to the tokens, in place of RoPE; and times tokens."""

    def __init__(self, family: Whisper, weights: WeightLoader) -> None:
        config = family.decoder
        tokens = family.special_tokens
        super().__init__(family, weights, config.layers, config.layers)
        name = f"{config.prefix}.embed_positions.weight"
        self._positions = weights.float32(name, config.max_positions, config.hidden)
        half = range(config.layers // 2, config.layers)  # Whisper's default is all of their heads.
        self._heads = tokens.alignment_heads or list(itertools.product(half, range(config.heads)))
        self._no_timestamps = tokens.no_timestamps

    def align(self, request: RequestState, rows: slice, workspace: Workspace) -> None:
        outputs = request.prompt_outputs
        assert outputs
        dim = self.config.head_dim
        layout = self.layout(request)

        def queries(layer: int, head: int) -> Tensor:
            buffer = workspace.buffer(f"queries {layer}", self.config.hidden)
            return buffer[rows, head * dim : (head + 1) * dim]

        def keys(layer: int, head: int) -> Tensor:
            pages = workspace.caches.cross_pages(layer)[list(layout.pages), head]
            return split_pages(pages, dim)[0].flatten(0, 1)[: outputs.params.aligned_rows]

        if not request.start:  # A step that failed may have left its chunk.
            layout.queries.clear()
        layout.queries.append(torch.stack([queries(*head) for head in self._heads]))
        if request.samples:
            stored = torch.stack([keys(*head) for head in self._heads])
            scores = torch.cat(layout.queries, 1) @ stored.to(layout.queries[0]).mT
            first = request.history.index(self._no_timestamps) + 1
            outputs.token_rows = token_rows(scores * dim**-0.5, first)

    def fill_positions(self, batch: Requests, rows: int, workspace: Workspace) -> None:
        positions = self.kernels.integers(workspace.caches.batch.positions[:rows])
        workspace.hidden[:rows] += self._positions.index_select(0, positions)
