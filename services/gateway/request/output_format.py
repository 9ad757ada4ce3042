"""The markup that an answer may hold besides text: reasoning tags and tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallSyntax:
    """Calls are: opening NAME middle ARGUMENTS, then (between NAME middle ARGUMENTS)*, closing."""

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time.
    closing: str

    @property
    def trigger(self) -> str:
        """Once the model has written this, it has chosen to call."""
        tag = re.match(r"<[^<>]+>|\[\w+\]", self.opening)
        return tag[0] if tag else self.opening


THINK_START, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class OutputFormat:
    """What an answer may hold besides text."""

    thinks: bool = False
    thinking: bool = False  # The prompt has opened its reasoning.
    syntax: ToolCallSyntax | None = None
    names: Sequence[str] = ()
    either: bool = False  # It is text or calls, as its start shows.

    @property
    def markup(self) -> list[str]:
        syntax = self.syntax
        calls = (
            [syntax.opening, syntax.middle, syntax.between or "", syntax.closing] if syntax else []
        )
        return calls + [THINK_START, THINK_END] * self.thinks
