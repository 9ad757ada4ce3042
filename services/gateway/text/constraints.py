"""Writes one llguidance grammar for a whole answer: its reasoning, its text and its calls."""

import json
from typing import Any

from llguidance import LLMatcher

from triptych.services.gateway.text.sections import THINK, THOUGHT, Outline
from triptych.services.gateway.text.trials import UNREAD
from triptych.services.gateway.validation import ChatRequest, Constraint
from triptych.services.vocabulary import Vocabulary

# With free white space, a small model can fill its whole answer with it.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def write_grammar(request: ChatRequest, outline: Outline, vocabulary: Vocabulary) -> str:
    rules, grammars = _Rules(vocabulary), []
    if request.constraint:
        grammars.append(_own_grammar(request.constraint) | {"name": "text"})
    answers = [] if request.must_call else ["@text" if request.constraint else "TEXT"]
    if syntax := outline.syntax:
        calls = [
            rules.add(
                f"{rules.literal(name + syntax.middle)} {rules.add(_arguments(schema, strict))}"
            )
            for name, (schema, strict) in request.chat.callable.items()
        ]
        call = rules.add(" | ".join(calls))
        if outline.either:
            opening = rules.literal(syntax.opening)
        else:
            rest = syntax.opening.removeprefix(syntax.trigger)
            opening = f"{rules.text_until(syntax.trigger)} {rules.literal(rest)}"
        single = request.single_call or syntax.between is None
        more = "" if single else f"({rules.literal(syntax.between or '')} {call})*"
        answers.append(f"{opening} {call} {more} {rules.literal(syntax.closing)}")
    reasoning = ""
    if outline.thinks:
        reasoning = f'{rules.text_until(THOUGHT)} ("\\n" "\\n"?)?'
        reasoning = reasoning if outline.thinking else f"({rules.literal(THINK)} {reasoning})?"
    lark = "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *rules.lines])
    return json.dumps({"grammars": [{"lark_grammar": lark}, *grammars]})


class _Rules:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.lines = vocabulary, ["TEXT: /(?s:.*)/"]

    def add(self, body: str, attributes: str = "") -> str:
        self.lines.append(f"{(name := f'rule{len(self.lines)}')}{attributes}: {body}")
        return name

    def literal(self, text: str) -> str:
        runs = self._vocabulary.split_added(text)
        return " ".join(f"<[{run}]>" if isinstance(run, int) else json.dumps(run) for run in runs)

    def text_until(self, mark: str) -> str:
        """The mark counts as its own token, and also spelled out."""
        spelled, token = (
            self.add(f"TEXT {json.dumps(mark)}", "[lazy]"),
            self._vocabulary.added.get(mark),
        )
        return spelled if token is None else f"({spelled} | TEXT <[{token}]>)"


def _arguments(schema: dict[str, Any], strict: bool) -> str:
    options = SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'type': 'object', 'x-guidance': options})}"


def _own_grammar(constraint: Constraint) -> dict[str, Any]:
    kind, value = constraint.kind, constraint.value
    if kind == "json_schema":
        return {"json_schema": value | {"x-guidance": SPACING}}
    if kind == "choice":
        return {"lark_grammar": "start: " + " | ".join(map(json.dumps, value))}
    if kind == "regex":
        return dict(json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0])
    return {UNREAD: value}
