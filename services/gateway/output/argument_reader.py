"""Turns a call's arguments into JSON as they stream, from the syntax that the model writes.

The grammar from argument_grammar.py has made them well formed, so nothing is checked here.
"""

import json
import re
from collections.abc import Callable, Generator

from triptych.services.gateway.output.raw_strings import other_values
from triptych.services.gateway.output.streamed_text import Steps, StreamedText
from triptych.services.gateway.request.output_format import (
    BareKeyArguments,
    OutputFormat,
    TaggedArguments,
)

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*", re.ASCII)
_JSON_STRING_BODY = re.compile(r'(?:[^"\\]+|\\.)*', re.DOTALL)


class ArgumentReader:
    """Reads the arguments of one call to one tool, and passes their JSON to `write` in pieces."""

    def __init__(
        self,
        text: StreamedText,
        write: Callable[[str], None],
        output_format: OutputFormat,
        tool: str,
    ) -> None:
        assert output_format.tool_call_syntax
        self._text = text
        self._write = write
        self._syntax = output_format.tool_call_syntax.arguments
        self._types = output_format.argument_types.get(tool, {})
        self._quote = self._syntax.quote if isinstance(self._syntax, BareKeyArguments) else ""

    def read(self) -> Steps:
        """Returns once the arguments have ended. The text after them stays unread."""
        tags = self._syntax
        if not isinstance(tags, TaggedArguments) or (yield from self._text.starts_with("{")):
            yield from self._value()
            return
        self._write("{")
        mark = tags.value_end.rstrip()
        comma = ""
        while (yield from self._text.starts_with(tags.key_start)):
            self._text.take(len(tags.key_start))
            pieces: list[str] = []
            yield from self._text.read_until([tags.value_start], pieces.append)
            key = "".join(pieces)
            self._write(f'{comma}"{_escaped(key)}": ')
            types = self._types.get(key, self._types.get(None, frozenset()))
            if (yield from self._is_raw_string(types, mark)):
                yield from self._raw_string(mark)
            else:
                yield from self._value()
                yield from self._text.skip(mark)
            yield from self._text.skip(tags.value_end.removeprefix(mark))
            comma = ", "
        self._write("}")

    def _is_raw_string(self, types: frozenset[str], mark: str) -> Generator[None, None, bool]:
        if "string" not in types or not (others := other_values(types, mark)):
            return "string" in types
        yield from self._word()
        return not re.match(others, self._text.unread)

    def _value(self) -> Steps:
        """Reads one value of JSON, in which keys may be bare and strings may be raw."""
        brackets: list[str] = []
        at_key = False
        while True:
            while not self._text.unread:
                yield
            first = self._text.unread[0]
            if first == '"':
                yield from self._json_string()
            elif at_key and first not in " }":
                yield from self._raw_string(":")
                self._write(":")
            elif first in "{}[],: ":
                self._write(self._text.take(1))
                if first in "{[":
                    brackets.append(first)
                elif first in "}]":
                    del brackets[-1:]
            elif first == self._quote[:1]:
                yield from self._text.skip(self._quote)
                yield from self._raw_string(self._quote)
            else:
                word = self._text.take((yield from self._word()) or 1)
                self._write(PYTHON_WORDS.get(word, word))
            if not brackets:
                return
            if first != " ":
                at_key = first in "{," and brackets[-1] == "{"

    def _json_string(self) -> Steps:
        self._write(self._text.take(1))
        while True:
            self._write(self._text.take(_length(_JSON_STRING_BODY, self._text.unread)))
            if self._text.unread.startswith('"'):
                break
            yield
        self._write(self._text.take(1))

    def _raw_string(self, mark: str) -> Steps:
        self._write('"')
        yield from self._text.read_until([mark], lambda text: self._write(_escaped(text)))
        self._write('"')

    def _word(self) -> Generator[None, None, int]:
        """Waits until any number or word at the start is whole, and returns its length."""
        while (length := _length(_WORD, self._text.unread)) == len(self._text.unread):
            yield
        return length


def _length(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
