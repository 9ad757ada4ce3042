"""Splits an answer, as it streams, into reasoning, text and tool calls.

The grammar from grammar.py has made every call well formed, so this only finds their edges.
"""

from collections.abc import Generator
from enum import Enum, auto

from triptych.services.gateway.output.argument_reader import ArgumentReader
from triptych.services.gateway.output.streamed_text import Steps, StreamedText
from triptych.services.gateway.request.output_format import OutputFormat


class OutputSection(Enum):
    REASONING = auto()
    TEXT = auto()
    NAME = auto()  # A tool's name begins a call.
    ARGUMENTS = auto()


class OutputParser:
    """A streaming parser of reasoning and tool calls. `add` resumes the generator `_answer`."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._text = StreamedText()
        self._section = OutputSection.TEXT  # The section that the text so far ends in.
        self._found: list[tuple[OutputSection, str]] = []
        self._steps = self._answer()

    @property
    def is_reasoning(self) -> bool:
        return self._section is OutputSection.REASONING

    def add(self, text: str, last: bool = False) -> list[tuple[OutputSection, str]]:
        """Takes more of the answer, and returns the parts whose section is certain."""
        self._text.unread += text
        self._found = []
        next(self._steps)
        if last and self._section is not OutputSection.ARGUMENTS:
            self._write(self._text.unread)  # No mark can follow the start of one now.
        return self._found

    def _write(self, text: str) -> None:
        if text:
            self._found.append((self._section, text))

    def _answer(self) -> Steps:
        yield from self._reasoning()
        syntax = self._format.tool_call_syntax
        headers = self._headers_after(syntax.opening if syntax else None)
        if self._format.text_or_calls and not (yield from self._text.starts_with(*headers)):
            headers = {}
        header = yield from self._text.read_until(headers, self._write)
        assert syntax  # With no headers, the text never ends.
        self._section = OutputSection.ARGUMENTS
        while True:
            name, read_ahead = headers[header]
            self._found.append((OutputSection.NAME, name))
            self._text.unread = read_ahead + self._text.unread
            yield from ArgumentReader(self._text, self._write, self._format, name).read()
            headers = self._headers_after(syntax.between)
            header = yield from self._text.read_until(headers, lambda markup: None)

    def _reasoning(self) -> Steps:
        tags = self._format.reasoning_tags
        if tags and (self._format.starts_in_reasoning or (yield from self._opens(tags.start))):
            self._section = OutputSection.REASONING
            yield from self._skip_line_breaks()
            yield from self._text.read_until([tags.end], self._write)
            self._section = OutputSection.TEXT
            yield from self._skip_line_breaks()

    def _opens(self, tag: str) -> Generator[None, None, bool]:
        """Whether the answer starts with a tag, after any white space. If so, it takes both."""
        while not (text := self._text.unread.lstrip()).startswith(tag):
            if not tag.startswith(text):
                return False
            yield
        self._text.unread = text.removeprefix(tag)
        return True

    def _skip_line_breaks(self) -> Steps:
        while not self._text.unread.lstrip("\n"):
            self._text.unread = ""
            yield
        self._text.unread = self._text.unread.lstrip("\n")

    def _headers_after(self, lead: str | None) -> dict[str, tuple[str, str]]:
        """Maps the text that starts a call to the tool's name, and to what it has read too far."""
        if lead is None or (syntax := self._format.tool_call_syntax) is None:
            return {}
        # Where nothing closes a name, only the next tag or brace tells "get" from "get_all".
        return {
            lead + name + syntax.middle + ahead: (name, ahead)
            for name in self._format.tool_names
            for ahead in ([""] if syntax.middle else ["<", "{"])
        }
