"""Turns a request's constraint and tools into a grammar that is known to compile."""

import asyncio
import re
from dataclasses import replace

from triptych.runners.interface.errors import GrammarError
from triptych.services.gateway.output.grammar import arguments_grammar, build_grammar
from triptych.services.gateway.output.grammar_validator import GrammarValidator
from triptych.services.gateway.output.schemas import without_patterns
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.gateway.request.validation import ChatRequest, Json
from triptych.services.tokenizer.tokenizer import Tokenizer


async def checked_grammar(
    request: ChatRequest,
    output_format: OutputFormat,
    tokenizer: Tokenizer,
    validator: GrammarValidator,
) -> str:
    """Returns "" for an answer with no constraint and no tools. Raises RequestError."""

    async def attempt(request: ChatRequest) -> str:
        grammar = await asyncio.to_thread(build_grammar, request, output_format, tokenizer)
        return await validator.validate(grammar)

    if not request.constraint and not output_format.tool_call_syntax:
        return ""
    chat = request.conversation
    try:
        try:
            return await attempt(request)
        except GrammarError:
            if not chat.allowed_tools:
                raise
        tools = {
            name: (await _enforceable(name, schema, strict, validator), strict)
            for name, (schema, strict) in chat.allowed_tools.items()
        }
        return await attempt(replace(request, conversation=replace(chat, allowed_tools=tools)))
    except GrammarError as error:
        raise invalid(
            request.constraint.kind if request.constraint else "tools", str(error)
        ) from None


async def _enforceable(name: str, schema: Json, strict: bool, validator: GrammarValidator) -> Json:
    """A tool's schema or, unless the tool is strict, that schema without its patterns."""
    for candidate in [schema] if strict else [schema, without_patterns(schema)]:
        try:
            await validator.validate(await asyncio.to_thread(arguments_grammar, candidate, strict))
        except GrammarError as error:
            # llguidance quotes the line of our grammar, which means nothing to the client.
            cause = re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n\s*\d+ \|", str(error))[0])
        else:
            return candidate
    raise invalid("tools", f"the parameters of {name} cannot be enforced: {cause}")
