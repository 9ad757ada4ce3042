"""Parts an answer, as it streams, into reasoning, text and tool calls.

The grammar from constraints.py has made every call well formed, so this only finds their edges.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from triptych.services.gateway.text.tools import CallSyntax

THINK, THOUGHT = "<think>", "</think>"


class Section(Enum):
    REASONING = auto()
    TEXT = auto()
    NAME = auto()  # A call begins.
    ARGUMENTS = auto()


@dataclass(frozen=True)
class Outline:
    """What an answer may hold besides text."""

    thinks: bool = False
    thinking: bool = False  # The prompt has opened its reasoning.
    syntax: CallSyntax | None = None
    names: Sequence[str] = ()
    either: bool = False  # It is text or calls, as its start shows.

    @property
    def markup(self) -> list[str]:
        syntax = self.syntax
        calls = (
            [syntax.opening, syntax.middle, syntax.between or "", syntax.closing] if syntax else []
        )
        return calls + [THINK, THOUGHT] * self.thinks


class Sections:
    """Each state reads what it can of `_text`, and returns whether the next state should go on."""

    def __init__(self, outline: Outline) -> None:
        self._outline, self._text, self._last = outline, "", False
        self._found: list[tuple[Section, str]] = []
        self._state: Callable[[], bool] = self._reasoning if outline.thinking else self._start
        self._fresh = outline.thinking  # Line breaks after a tag are not part of what follows.
        self._headers = self._headers_after(outline.syntax.opening if outline.syntax else None)
        self._depth, self._in_string, self._escaped = 0, False, False

    def add(self, text: str, last: bool = False) -> list[tuple[Section, str]]:
        self._text, self._last, self._found = self._text + text, last, []
        while self._text and self._state():
            pass
        return [(section, text) for section, text in self._found if text]

    def _headers_after(self, lead: str | None) -> dict[str, str]:
        if lead is None or (syntax := self._outline.syntax) is None:
            return {}
        return {lead + name + syntax.middle: name for name in self._outline.names}

    def _start(self) -> bool:
        text = self._text.lstrip()
        if self._outline.thinks and text.startswith(THINK):
            self._text, self._fresh, self._state = text.removeprefix(THINK), True, self._reasoning
        elif self._outline.thinks and THINK.startswith(text) and not self._last:
            return False
        else:
            self._state = self._answer
        return True

    def _reasoning(self) -> bool:
        if self._until([THOUGHT], Section.REASONING):
            self._fresh, self._state = True, self._answer
        return self._state == self._answer

    def _answer(self) -> bool:
        self._trim()
        starts = (h.startswith(self._text) or self._text.startswith(h) for h in self._headers)
        if self._outline.either and not any(starts):
            self._headers = {}
        return self._begin_call(self._until(self._headers, Section.TEXT))

    def _after_call(self) -> bool:
        return self._begin_call(self._until(self._headers, None))

    def _begin_call(self, header: str | None) -> bool:
        if header:
            self._found.append((Section.NAME, self._headers[header]))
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
                assert self._outline.syntax
                self._emit(Section.ARGUMENTS, end)
                self._headers = self._headers_after(self._outline.syntax.between)
                self._state = self._after_call
                return True
        self._emit(Section.ARGUMENTS, len(self._text))
        return False

    def _until(self, marks: Iterable[str], section: Section | None) -> str | None:
        """Takes text up to the first mark, and that. Holds back what could be the start of one."""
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
        if self._fresh:
            self._text = self._text.lstrip("\n")
            self._fresh = not self._text

    def _emit(self, section: Section | None, length: int) -> None:
        if section:
            self._found.append((section, self._text[:length]))
        self._text = self._text[length:]
