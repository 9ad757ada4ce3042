"""Writes one llguidance grammar for a whole answer: its reasoning, its text and its calls."""

import json
from typing import Any

from llguidance import LLMatcher

from triptych.services.gateway.output.grammar_validator import UNPARSED_GRAMMAR
from triptych.services.gateway.output.schemas import without_look_arounds, without_vacuous_keywords
from triptych.services.gateway.request.output_format import THINK_END, THINK_START, OutputFormat
from triptych.services.gateway.request.validation import ChatRequest, Constraint
from triptych.services.tokenizer.tokenizer import Tokenizer

# JSON's white space is restricted, since a small model can fill its whole answer with it.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def build_grammar(request: ChatRequest, output_format: OutputFormat, tokenizer: Tokenizer) -> str:
    rules, grammars = _Rules(tokenizer), []
    if request.constraint:
        grammars.append(_constraint_grammar(request.constraint) | {"name": "text"})
    answers = [] if request.must_call else ["@text" if request.constraint else "TEXT"]
    if syntax := output_format.tool_call_syntax:
        calls = []
        for name, (schema, strict) in request.conversation.allowed_tools.items():
            arguments = rules.add(_arguments(schema, strict))
            calls.append(rules.add(f"{rules.literal(name + syntax.middle)} {arguments}"))
        call = rules.add(" | ".join(calls))
        if output_format.text_or_calls:
            opening = rules.literal(syntax.opening)
        else:
            rest = syntax.opening.removeprefix(syntax.trigger)
            opening = f"{rules.text_until(syntax.trigger)} {rules.literal(rest)}"
        single = request.single_call or syntax.between is None
        more = "" if single else f"({rules.literal(syntax.between or '')} {call})*"
        answers.append(f"{opening} {call} {more} {rules.literal(syntax.closing)}")
    reasoning = ""
    if output_format.may_reason:
        reasoning = f'{rules.text_until(THINK_END)} ("\\n" "\\n"?)?'
        if not output_format.starts_in_reasoning:
            reasoning = f"({rules.literal(THINK_START)} {reasoning})?"
    lark = "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *rules.lines])
    return json.dumps({"grammars": [{"lark_grammar": lark}, *grammars]})


class _Rules:
    """Collects the rules of a Lark grammar."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.lines = tokenizer, ["TEXT: /(?s:.*)/"]

    def add(self, body: str, attributes: str = "") -> str:
        self.lines.append(f"{(name := f'rule{len(self.lines)}')}{attributes}: {body}")
        return name

    def literal(self, text: str) -> str:
        runs = self._tokenizer.split_added(text)
        return " ".join(f"<[{run}]>" if isinstance(run, int) else json.dumps(run) for run in runs)

    def text_until(self, marker: str) -> str:
        """Matches any text up to a marker, whether that is its own token or is spelled out."""
        spelled = self.add(f"TEXT {json.dumps(marker)}", "[lazy]")
        token = self._tokenizer.added_tokens.get(marker)
        return spelled if token is None else f"({spelled} | TEXT <[{token}]>)"


def _arguments(schema: dict[str, Any], strict: bool) -> str:
    options = SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    schema = without_vacuous_keywords(schema if strict else without_look_arounds(schema))
    return f"%json {json.dumps(schema | {'type': 'object', 'x-guidance': options})}"


def arguments_grammar(schema: dict[str, Any], strict: bool) -> str:
    """A grammar of one tool's arguments alone, to find the tool that fails a whole grammar."""
    return json.dumps({"grammars": [{"lark_grammar": f"start: {_arguments(schema, strict)}"}]})


def _constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    kind, value = constraint.kind, constraint.value
    if kind == "json_schema":
        return {"json_schema": without_vacuous_keywords(value) | {"x-guidance": SPACING}}
    if kind == "choice":
        return {"lark_grammar": "start: " + " | ".join(map(json.dumps, value))}
    if kind == "regex":
        return dict(json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0])
    return {UNPARSED_GRAMMAR: value}
