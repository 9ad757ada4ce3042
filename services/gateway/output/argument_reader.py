"""Turns a call's arguments into JSON as they stream, from the syntax that the model writes.

The grammar from argument_grammar.py has made them well formed, so nothing is checked here.
"""

import json
import re
from collections.abc import Callable, Generator

from triptych.services.gateway.output.raw_strings import other_values
from triptych.services.gateway.request.output_format import (
    BareKeyArguments,
    OutputFormat,
    TaggedArguments,
)

Steps = Generator[None, None, None]  # Each yield waits for more text.

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*", re.ASCII)
_JSON_STRING_BODY = re.compile(r'(?:[^"\\]+|\\.)*', re.DOTALL)


class ArgumentReader:
    """Reads the arguments of one call to one tool."""

    def __init__(self, output_format: OutputFormat, tool: str) -> None:
        assert output_format.tool_call_syntax
        syntax = output_format.tool_call_syntax.arguments
        self._types = output_format.argument_types.get(tool, {})
        self._quote = syntax.quote if isinstance(syntax, BareKeyArguments) else ""
        self._text, self._json = "", list[str]()
        self._steps = self._tagged(syntax) if isinstance(syntax, TaggedArguments) else self._value()

    def add(self, text: str) -> tuple[str, str | None]:
        """Returns more of the JSON and, once the arguments have ended, the text after them."""
        self._text += text
        ended = next(self._steps, True)
        written = "".join(self._json)
        self._json.clear()
        return written, self._text if ended else None

    def _tagged(self, tags: TaggedArguments) -> Steps:
        if (yield from self._starts_with("{")):
            yield from self._value()
            return
        self._json.append("{")
        mark, comma = tags.value_end.rstrip(), ""
        while (yield from self._starts_with(tags.key_start)):
            self._take(len(tags.key_start))
            pieces: list[str] = []
            yield from self._until(tags.value_start, pieces.append)
            key = "".join(pieces)
            self._json.append(f'{comma}"{_escaped(key)}": ')
            types = self._types.get(key, self._types.get(None, frozenset()))
            if (yield from self._is_raw_string(types, mark)):
                yield from self._raw_string(mark)
            else:
                yield from self._value()
                yield from self._skip(mark)
            yield from self._skip(tags.value_end.removeprefix(mark))
            comma = ", "
        self._json.append("}")

    def _is_raw_string(self, types: frozenset[str], mark: str) -> Generator[None, None, bool]:
        if "string" not in types or not (others := other_values(types, mark)):
            return "string" in types
        yield from self._word()
        return not re.match(others, self._text)

    def _value(self) -> Steps:
        """Reads one value of JSON, in which keys may be bare and strings may be raw."""
        brackets, at_key = list[str](), False
        while True:
            while not self._text:
                yield
            first = self._text[0]
            if first == '"':
                yield from self._json_string()
            elif at_key and first not in " }":
                yield from self._raw_string(":")
                self._json.append(":")
            elif first in "{}[],: ":
                self._json.append(self._take(1))
                if first in "{[":
                    brackets.append(first)
                elif first in "}]":
                    del brackets[-1:]
            elif first == self._quote[:1]:
                yield from self._skip(self._quote)
                yield from self._raw_string(self._quote)
            else:
                word = self._take((yield from self._word()) or 1)
                self._json.append(PYTHON_WORDS.get(word, word))
            if not brackets:
                return
            if first != " ":
                at_key = first in "{," and brackets[-1] == "{"

    def _json_string(self) -> Steps:
        self._json.append(self._take(1))
        while True:
            self._json.append(self._take(_length(_JSON_STRING_BODY, self._text)))
            if self._text.startswith('"'):
                break
            yield
        self._json.append(self._take(1))

    def _raw_string(self, mark: str) -> Steps:
        self._json.append('"')
        yield from self._until(mark, lambda text: self._json.append(_escaped(text)))
        self._json.append('"')

    def _word(self) -> Generator[None, None, int]:
        """Waits until any number or word at the start is whole, and returns its length."""
        while (length := _length(_WORD, self._text)) == len(self._text):
            yield
        return length

    def _until(self, mark: str, write: Callable[[str], None]) -> Steps:
        """Passes on the text before a mark, holding back what may be its start, and drops it."""
        while (at := self._text.find(mark)) < 0:
            ends = reversed(range(len(mark)))
            held = next(end for end in ends if self._text.endswith(mark[:end]))
            write(self._take(len(self._text) - held))
            yield
        write(self._take(at))
        self._take(len(mark))

    def _starts_with(self, mark: str) -> Generator[None, None, bool]:
        while len(self._text) < len(mark) and mark.startswith(self._text):
            yield
        return self._text.startswith(mark)

    def _skip(self, mark: str) -> Steps:
        yield from self._starts_with(mark)
        self._take(len(mark))

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken


def _length(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
