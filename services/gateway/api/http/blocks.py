"""Cuts an answer into the blocks that the Responses and Messages APIs are both made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from triptych.protos.v1 import inference_pb2 as api

Kind = Literal["reasoning", "text", "call"]
Change = Literal["open", "add", "close"]


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call with its arguments as the text."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Blocks:
    """Takes an answer's deltas. An added piece is the last of its block's `parts`."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    def add(self, choice: api.Choice) -> Iterator[tuple[Change, Block]]:
        """Yields each change before it makes the next, so a block is seen as it then stands."""
        yield from self._append("reasoning", choice.reasoning)
        yield from self._append("text", choice.text)
        for call in choice.tool_calls:
            if call.name:
                yield from self._open("call", call.id, call.name)
            yield from self._append("call", call.arguments)
        if choice.finish_reason:
            if not self.all:  # Clients expect an answer to have some content.
                yield from self._open("text")
            yield "close", self.all[-1]

    def _append(self, kind: Kind, text: str) -> Iterator[tuple[Change, Block]]:
        if text:
            if not self.all or self.all[-1].kind != kind:
                yield from self._open(kind)
            self.all[-1].parts.append(text)
            yield "add", self.all[-1]

    def _open(
        self, kind: Kind, call_id: str = "", name: str = ""
    ) -> Iterator[tuple[Change, Block]]:
        if self.all:
            yield "close", self.all[-1]
        self.all.append(Block(len(self.all), kind, call_id, name))
        yield "open", self.all[-1]
