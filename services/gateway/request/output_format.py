"""The markup that an answer may hold besides text: reasoning tags and tool calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is: key_start KEY value_start VALUE value_end, as Qwen3.5 and GLM write them.

    A string stands as it is, with no quotes or escapes. Any other value is JSON.
    """

    key_start: str
    value_start: str
    value_end: str


@dataclass(frozen=True)
class BareKeyArguments:
    """Gemma 4's form: like JSON, but keys are bare, and strings stand unescaped within `quote`."""

    quote: str


ArgumentSyntax = TaggedArguments | BareKeyArguments | None  # None is a JSON object.


@dataclass(frozen=True)
class ToolCallSyntax:
    """The text that a model writes around its tool calls.

    Calls are: opening NAME middle ARGUMENTS, then (between NAME middle ARGUMENTS)*, closing.
    """

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time.
    closing: str
    arguments: ArgumentSyntax = None

    @property
    def trigger(self) -> str:
        """The start of `opening` that commits the model to a tool call."""
        tag = re.match(r"<[^<>]+>|\[\w+\]", self.opening)
        return tag[0] if tag else self.opening


@dataclass(frozen=True)
class ReasoningTags:
    """The text that a model writes around its reasoning."""

    start: str
    end: str


THINK_TAGS = ReasoningTags("<think>", "</think>")

# The JSON types that each of a tool's arguments may have. The key None stands for all other keys.
ArgumentTypes = Mapping[str | None, frozenset[str]]


@dataclass(frozen=True)
class OutputFormat:
    """The reasoning and tool calls that one request's answer may hold besides text."""

    reasoning_tags: ReasoningTags | None = None  # Set if the answer may open with reasoning.
    starts_in_reasoning: bool = False  # The prompt has already opened the reasoning.
    tool_call_syntax: ToolCallSyntax | None = None
    tool_names: Sequence[str] = ()  # The tools that the answer may call.
    text_or_calls: bool = False  # The answer is all text or all tool calls, as its start shows.
    # By tool. Between tags, only this tells the string "7" from the number.
    argument_types: Mapping[str, ArgumentTypes] = field(default_factory=dict)

    @property
    def markup(self) -> list[str]:
        texts = [self.reasoning_tags.start, self.reasoning_tags.end] if self.reasoning_tags else []
        if syntax := self.tool_call_syntax:
            texts += [syntax.opening, syntax.middle, syntax.between or "", syntax.closing]
            texts += astuple(syntax.arguments) if syntax.arguments else ()
        return texts
