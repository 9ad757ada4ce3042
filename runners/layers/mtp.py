"""A checkpoint's multi-token prediction (MTP) head, which drafts the token after the next."""

from collections.abc import Sequence
from dataclasses import dataclass

from triptych.runners.backends.interface import Norm, PackedLinear, Program
from triptych.runners.layers.workspace import Sublayer, Workspace


@dataclass(frozen=True)
class MtpHead:
    """A decoder layer with KV of its own. A row's input is the model's output at that position,
    joined with the next token's embedding. The model's own LM head reads its output."""

    from_embedding: PackedLinear  # The joining projection's two halves, each with its norm.
    from_hidden: PackedLinear
    sublayers: Sequence[Sublayer]
    norm: Norm

    def record(self, program: Program, workspace: Workspace, model_norm: Norm) -> None:
        hidden = workspace.hidden
        width = workspace.hidden.shape[1]
        program.normalize(hidden, model_norm, normed := workspace.buffer("normed", width))
        program.linear(normed, self.from_hidden, hidden)
        program.linear(workspace.input("next", width), self.from_embedding, hidden, add=hidden)
        for sublayer in self.sublayers:
            sublayer.record(program, workspace)
