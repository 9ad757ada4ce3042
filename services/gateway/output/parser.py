"""Splits an answer, as it streams, into reasoning, text and tool calls.

The grammar from grammar.py has made every call well formed, so this only finds their edges.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial

from triptych.services.gateway.output.argument_reader import ArgumentReader
from triptych.services.gateway.request.output_format import OutputFormat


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
        # Line breaks that follow a tag are dropped.
        self._after_tag = output_format.starts_in_reasoning
        syntax = output_format.tool_call_syntax
        self._headers = self._headers_after(syntax.opening if syntax else None)

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def add(self, text: str, last: bool = False) -> list[tuple[OutputSection, str]]:
        """Takes more of the answer, and returns the parts whose section is certain."""
        self._text, self._last, self._found = self._text + text, last, []
        while self._text and self._state():
            pass
        return [(section, text) for section, text in self._found if text]

    def _headers_after(self, lead: str | None) -> dict[str, tuple[str, str]]:
        """Maps the text that starts a call to the tool's name, and to what it has read too far."""
        if lead is None or (syntax := self._output_format.tool_call_syntax) is None:
            return {}
        # Where nothing closes a name, only the next tag or brace tells "get" from "get_all".
        return {
            lead + name + syntax.middle + ahead: (name, ahead)
            for name in self._output_format.tool_names
            for ahead in ([""] if syntax.middle else ["<", "{"])
        }

    def _start(self) -> bool:
        text, tags = self._text.lstrip(), self._output_format.reasoning_tags
        if tags and text.startswith(tags.start):
            self._text = text.removeprefix(tags.start)
            self._after_tag, self._state = True, self._reasoning
        elif tags and tags.start.startswith(text) and not self._last:
            return False
        else:
            self._state = self._answer
        return True

    def _reasoning(self) -> bool:
        assert self._output_format.reasoning_tags
        if self._read_until([self._output_format.reasoning_tags.end], OutputSection.REASONING):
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
            name, read_ahead = self._headers[header]
            self._found.append((OutputSection.NAME, name))
            self._text = read_ahead + self._text
            self._state = partial(self._arguments, ArgumentReader(self._output_format, name))
        return bool(header)

    def _arguments(self, reader: ArgumentReader) -> bool:
        arguments, rest = reader.add(self._text)
        self._found.append((OutputSection.ARGUMENTS, arguments))
        self._text = rest or ""
        if rest is not None:
            assert self._output_format.tool_call_syntax
            self._headers = self._headers_after(self._output_format.tool_call_syntax.between)
            self._state = self._after_call
        return rest is not None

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
