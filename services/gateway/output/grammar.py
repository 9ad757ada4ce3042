"""Writes one llguidance grammar for a whole answer: its reasoning, its text and its calls."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from triptych.services.gateway.output.argument_grammar import ArgumentGrammar
from triptych.services.gateway.output.grammar_validator import UNPARSED_GRAMMAR
from triptych.services.gateway.output.lark import SPACING, Rules, grammar_text
from triptych.services.gateway.output.schemas import without_vacuous_keywords
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.gateway.request.validation import ChatRequest, Constraint
from triptych.services.tokenizer.tokenizer import Tokenizer


def build_grammar(
    request: ChatRequest,
    output_format: OutputFormat,
    tools: Mapping[str, ArgumentGrammar],
    tokenizer: Tokenizer,
) -> str:
    rules = Rules(tokenizer)
    grammars = []
    if request.constraint:
        grammars.append(_constraint_grammar(request.constraint) | {"name": "text"})
    answers = [] if request.must_call else ["@text" if request.constraint else "TEXT"]
    if syntax := output_format.tool_call_syntax:
        calls = []
        for name, arguments in tools.items():
            rules.lines += arguments.lines
            calls.append(rules.add(f"{rules.literal(name + syntax.middle)} {arguments.rule}"))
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
    if tags := output_format.reasoning_tags:
        reasoning = f'{rules.text_until(tags.end)} ("\\n" "\\n"?)?'
        if not output_format.starts_in_reasoning:
            reasoning = f"({rules.literal(tags.start)} {reasoning})?"
    start = f"start: {reasoning} ({' | '.join(answers)})"
    return grammar_text([start, "TEXT: /(?s:.*)/", *rules.lines], *grammars)


def _constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    kind = constraint.kind
    value = constraint.value
    if kind == "json_schema":
        return {"json_schema": without_vacuous_keywords(value) | {"x-guidance": SPACING}}
    if kind == "choice":
        return {"lark_grammar": "start: " + " | ".join(map(json.dumps, value))}
    if kind == "regex":
        return dict(json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0])
    return {UNPARSED_GRAMMAR: value}
