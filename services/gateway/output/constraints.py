"""Turns a request's constraint and tools into a grammar that is known to compile."""

import re
from dataclasses import replace
from functools import partial

from triptych.runners.interface.errors import GrammarError
from triptych.services.gateway.output.argument_grammar import ArgumentGrammar, argument_grammar
from triptych.services.gateway.output.grammar import build_grammar
from triptych.services.gateway.output.grammar_validator import GrammarTurns
from triptych.services.gateway.output.lark import grammar_text
from triptych.services.gateway.output.schemas import without_patterns
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.gateway.request.validation import ChatRequest, Json
from triptych.services.tokenizer.tokenizer import Tokenizer


async def checked_grammar(
    request: ChatRequest,
    output_format: OutputFormat,
    tokenizer: Tokenizer,
    turns: GrammarTurns,
) -> tuple[str, OutputFormat]:
    """Returns the grammar, and the format with the types by which to read calls' arguments.

    The grammar is "" for an answer with no constraint and no tools. Raises RequestError.
    """
    if not request.constraint and not output_format.tool_call_syntax:
        return "", output_format
    schemas = request.conversation.allowed_tools
    syntax = output_format.tool_call_syntax.arguments if output_format.tool_call_syntax else None

    def as_given() -> dict[str, ArgumentGrammar]:
        return {name: argument_grammar(name, *schemas[name], syntax, tokenizer) for name in schemas}

    async def attempt(tools: dict[str, ArgumentGrammar]) -> tuple[str, OutputFormat]:
        grammar = await turns.write(
            partial(build_grammar, request, output_format, tools, tokenizer)
        )
        types = {name: arguments.types for name, arguments in tools.items()}
        return await turns.validate(grammar), replace(output_format, argument_types=types)

    async def enforceable(name: str, schema: Json, strict: bool) -> ArgumentGrammar:
        """Compiles a tool alone: also as JSON and, unless it is strict, without its patterns."""
        for candidate in [schema] if strict else [schema, without_patterns(schema)]:
            for form in dict.fromkeys([syntax, None]):
                arguments = await turns.write(
                    partial(argument_grammar, name, candidate, strict, form, tokenizer)
                )
                try:
                    await turns.validate(
                        grammar_text([f"start: {arguments.rule}", *arguments.lines])
                    )
                except GrammarError as error:
                    # llguidance quotes the line of our grammar, which means nothing to the client.
                    cause = re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n\s*\d+ \|", str(error))[0])
                else:
                    return arguments
        raise invalid("tools", f"the parameters of {name} cannot be enforced: {cause}")

    try:
        try:
            return await attempt(await turns.write(as_given) if schemas else {})
        except GrammarError:
            if not schemas:
                raise
        return await attempt({name: await enforceable(name, *schemas[name]) for name in schemas})
    except GrammarError as error:
        raise invalid(
            request.constraint.kind if request.constraint else "tools", str(error)
        ) from None
