"""Splits an answer, as it streams, into reasoning, text and tool calls.

The grammar from grammar.py has made every call well formed, so this only finds their edges.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto

from triptych.services.gateway.request.output_format import THINK_END, THINK_START, OutputFormat


class OutputSection(Enum):
    REASONING = auto()
    TEXT = auto()
    NAME = auto()  # A tool's name begins a call.
    ARGUMENTS = auto()


class OutputParser:
    """A streaming parser of reasoning and tool calls.

    Each state is a method, which reads what it can of `_text` and returns whether to go on.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format, self._text, self._last = output_format, "", False
        self._found: list[tuple[OutputSection, str]] = []
        self._state: Callable[[], bool] = (
            self._reasoning if output_format.starts_in_reasoning else self._start
        )
        self._after_tag = (
            output_format.starts_in_reasoning
        )  # Line breaks that follow a tag are dropped.
        syntax = output_format.tool_call_syntax
        self._headers = self._headers_after(syntax.opening if syntax else None)
        self._depth, self._in_string, self._escaped = 0, False, False

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def add(self, text: str, last: bool = False) -> list[tuple[OutputSection, str]]:
        """Takes more of the answer, and returns the parts whose section is certain."""
        self._text, self._last, self._found = self._text + text, last, []
        while self._text and self._state():
            pass
        return [(section, text) for section, text in self._found if text]

    def _headers_after(self, lead: str | None) -> dict[str, str]:
        """Maps the text that starts a call, from `lead` up to its arguments, to the tool's name."""
        if lead is None or (syntax := self._output_format.tool_call_syntax) is None:
            return {}
        return {lead + name + syntax.middle: name for name in self._output_format.tool_names}

    def _start(self) -> bool:
        text = self._text.lstrip()
        if self._output_format.may_reason and text.startswith(THINK_START):
            self._text = text.removeprefix(THINK_START)
            self._after_tag, self._state = True, self._reasoning
        elif self._output_format.may_reason and THINK_START.startswith(text) and not self._last:
            return False
        else:
            self._state = self._answer
        return True

    def _reasoning(self) -> bool:
        if self._read_until([THINK_END], OutputSection.REASONING):
            self._after_tag, self._state = True, self._answer
        return self._state == self._answer

    def _answer(self) -> bool:
        self._trim()
        starts = (h.startswith(self._text) or self._text.startswith(h) for h in self._headers)
        if self._output_format.text_or_calls and not any(starts):
            self._headers = {}
        return self._begin_call(self._read_until(self._headers, OutputSection.TEXT))

    def _after_call(self) -> bool:
        return self._begin_call(self._read_until(self._headers, None))

    def _begin_call(self, header: str | None) -> bool:
        if header:
            self._found.append((OutputSection.NAME, self._headers[header]))
            self._state = self._arguments
        return bool(header)

    def _arguments(self) -> bool:
        for end, character in enumerate(self._text, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if character == "}" and not self._depth:
                assert self._output_format.tool_call_syntax
                self._emit(OutputSection.ARGUMENTS, end)
                self._headers = self._headers_after(self._output_format.tool_call_syntax.between)
                self._state = self._after_call
                return True
        self._emit(OutputSection.ARGUMENTS, len(self._text))
        return False

    def _read_until(self, marks: Iterable[str], section: OutputSection | None) -> str | None:
        """Consumes text through the first marker, and returns that. Holds back a partial marker."""
        self._trim()
        text = self._text
        if found := min(((at, m) for m in marks if (at := text.find(m)) >= 0), default=None):
            self._emit(section, found[0])
            self._text = self._text.removeprefix(found[1])
            return found[1]
        starts = (i for i in range(len(text)) if any(mark.startswith(text[i:]) for mark in marks))
        self._emit(section, len(text) if self._last else next(starts, len(text)))
        return None

    def _trim(self) -> None:
        if self._after_tag:
            self._text = self._text.lstrip("\n")
            self._after_tag = not self._text

    def _emit(self, section: OutputSection | None, length: int) -> None:
        if section:
            self._found.append((section, self._text[:length]))
        self._text = self._text[length:]
