"""The markup that an answer may hold besides text: reasoning tags and tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallSyntax:
    """The text that a model writes around its tool calls.

    Calls are: opening NAME middle ARGUMENTS, then (between NAME middle ARGUMENTS)*, closing.
    """

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time.
    closing: str

    @property
    def trigger(self) -> str:
        """The start of `opening` that commits the model to a tool call."""
        tag = re.match(r"<[^<>]+>|\[\w+\]", self.opening)
        return tag[0] if tag else self.opening


THINK_START, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class OutputFormat:
    """The reasoning and tool calls that one request's answer may hold besides text."""

    may_reason: bool = False  # The answer may open with reasoning.
    starts_in_reasoning: bool = False  # The prompt has already opened the reasoning.
    tool_call_syntax: ToolCallSyntax | None = None
    tool_names: Sequence[str] = ()  # The tools that the answer may call.
    text_or_calls: bool = False  # The answer is all text or all tool calls, as its start shows.

    @property
    def markup(self) -> list[str]:
        tags = [THINK_START, THINK_END] if self.may_reason else []
        if syntax := self.tool_call_syntax:
            return [syntax.opening, syntax.middle, syntax.between or "", syntax.closing, *tags]
        return tags
