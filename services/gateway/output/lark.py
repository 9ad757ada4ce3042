"""Helps to write grammars in llguidance's dialect of Lark."""

import functools
import json
from typing import Any

from blake3 import blake3
from llguidance import regex_to_lark

from triptych.services.tokenizer.tokenizer import Tokenizer

# JSON's white space is restricted, since a small model can fill its whole answer with it.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Any bytes, as the complement of nothing. Under a ~, /.*/ will not do: it matches only UTF-8, so
# llguidance would search every length of a bounded string for a match, and run out of fuel.
ANY_BYTES = "(~/[a&&b]/)"


def regex(pattern: str) -> str:
    """As in JSON Schema, \\d and \\w match only ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_value(schema: dict[str, Any], strict: bool) -> str:
    options = SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def grammar_text(lines: list[str], *named: dict[str, Any]) -> str:
    """A whole grammar in llguidance's form: Lark rules, and the grammars that those refer to."""
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(dict.fromkeys(lines))}, *named]})


def _digest(text: str) -> str:
    return blake3(text.encode()).hexdigest(10)


class Rules:
    """Collects the rules of a grammar. Those of two collections mix if their prefixes differ.

    A rule is named after its body, so that one which many tools share is compiled once.
    """

    def __init__(self, tokenizer: Tokenizer, prefix: str = "answer") -> None:
        self._tokenizer = tokenizer
        self._prefix = prefix
        self._count = 0
        self._split = functools.cache(tokenizer.split_added)
        self.lines: list[str] = []

    def new_name(self) -> str:
        """Names a rule ahead of its body, which may then refer to it."""
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def add(self, body: str, attributes: str = "", name: str = "") -> str:
        name = name or f"rule_{_digest(attributes + body)}"
        self.lines.append(f"{name}{attributes}: {body}")
        return name

    def terminal(self, body: str) -> str:
        """Adds a regular expression, which may use & and ~, and is matched as one lexeme."""
        return self.add(body, name=f"TERMINAL_{_digest(body).upper()}")

    def literal(self, text: str) -> str:
        runs = self._split(text)
        return " ".join(f"<[{run}]>" if isinstance(run, int) else quoted(run) for run in runs)

    def text_until(self, marker: str) -> str:
        """Matches any text up to a marker, whether that is its own token or is spelled out."""
        spelled = self.add(f"TEXT {quoted(marker)}", "[lazy]")
        token = self._tokenizer.added_tokens.get(marker)
        return spelled if token is None else f"({spelled} | TEXT <[{token}]>)"

    def closed_by(self, marker: str, expression: str) -> str:
        """Matches a regular expression's texts that do not hold a marker, and then the marker."""
        body = f"({expression}) & ~({ANY_BYTES} {quoted(marker)} {ANY_BYTES})"
        first = self._split(marker)[0]
        if isinstance(first, int):
            return f"{self.terminal(body)} {self.literal(marker)}"
        # The lexer never backs up, so it must match the text and a spelled marker as one.
        lexeme = self.terminal(f"({body}) {quoted(first)}")
        return f"{lexeme} {self.literal(marker.removeprefix(first))}"
