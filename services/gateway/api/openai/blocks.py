"""Cuts an answer into the blocks that the Responses and Messages APIs are both made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from triptych.protos.v1 import inference_pb2 as api


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call with its arguments as the text."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


Change = Literal["open", "add", "close"]


class Blocks:
    """Takes an answer's deltas. An added piece is the last of its block's `parts`."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    def add(self, choice: api.Choice) -> Iterator[tuple[Change, Block]]:
        """Yields each change before it makes the next, so a block is seen as it then stands."""
        pieces = [
            Block(0, "reasoning", parts=[choice.reasoning]),
            Block(0, "text", parts=[choice.text]),
        ]
        pieces += (Block(0, "call", c.id, c.name, [c.arguments]) for c in choice.tool_calls)
        for piece in pieces:
            if not (text := piece.parts.pop()) and not piece.name:
                continue
            if piece.name or not self.all or self.all[-1].kind != piece.kind:
                yield from self._open(piece)
            if text:
                self.all[-1].parts.append(text)
                yield "add", self.all[-1]
        if choice.finish_reason:
            if not self.all:  # Clients expect an answer to have some content.
                yield from self._open(Block(0, "text"))
            yield "close", self.all[-1]

    def _open(self, block: Block) -> Iterator[tuple[Change, Block]]:
        if self.all:
            yield "close", self.all[-1]
        block.index = len(self.all)
        self.all.append(block)
        yield "open", block
