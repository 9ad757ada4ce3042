"""Learns how a model writes tool calls and reasoning, by rendering them with its chat template."""

import json
import re

from triptych.services.gateway.prompt.content import (
    PROBE_ID,
    QUESTION,
    MessageRenderer,
    probe_call,
)
from triptych.services.gateway.request.output_format import (
    ArgumentSyntax,
    BareKeyArguments,
    ReasoningTags,
    TaggedArguments,
    ToolCallSyntax,
)

# For a model whose template knows no tools. It is taught by rewrites.INSTRUCTIONS.
PLAIN_SYNTAX = ToolCallSyntax(
    opening='<tool_call>{"name": "',
    middle='", "arguments": ',
    between='}</tool_call>\n<tool_call>{"name": "',
    closing="}</tool_call>",
)

_ARGUMENTS = {"probe_a": "probe_value", "probe_b": [7]}
_CALL = probe_call(_ARGUMENTS)
# How those arguments look in the syntaxes that are not JSON.
_BARE_KEYS = re.compile(r"\{probe_a:(<.+?>)probe_value\1,probe_b:\[7\]\}")
_TAGGED = re.compile(
    r"""(<[^<]*)probe_a(["<>].*?)probe_value(\s*<.+?)\1probe_b\2\[7\]\3""", re.DOTALL
)
_REASONING = re.compile(r"([<[]\|?([\w:]+)[]>]\w*)\s*probe_reasoning\s*([<[]/?\2\|?[]>])")


def native_syntax(renderer: MessageRenderer) -> ToolCallSyntax | None:
    """Returns None unless the template lists tools, and writes calls in a way that we can read."""
    head, _, tail = _answered(renderer, content=["probe_text"]).partition("probe_text")
    texts = [
        _answered(renderer, tool_calls=[_CALL] * count).replace(f', "id": "{PROBE_ID}"', "")
        for count in (1, 2)
    ]
    if "listed_name" not in head or not texts[0].startswith(head := head.rstrip()):
        return None
    written, arguments = _find_arguments(texts[0].removeprefix(head))
    one, two = (
        re.split(f"(?s)probe_name(.*?){re.escape(written)}", text.removeprefix(head).lstrip())
        for text in texts
    )
    if len(one) != 3 or not one[0] or PROBE_ID in "".join(one):
        return None
    between = two[2] if len(two) == 5 else None
    closing = one[2].removesuffix(tail)
    if not one[2].endswith(tail):  # Gemma 4 ends a turn that has calls with another token.
        closing = re.sub(r"<[^<>]+>\s*$", "", closing)
        if not (between and between.startswith(closing)):
            return None
    if isinstance(arguments, TaggedArguments) and not closing.startswith("<"):
        return None  # Nothing would show where the arguments end.
    return ToolCallSyntax(one[0], one[1], between, closing.rstrip(), arguments)


def _find_arguments(text: str) -> tuple[str, ArgumentSyntax]:
    if match := _BARE_KEYS.search(text):
        return match[0], BareKeyArguments(match[1])
    if match := _TAGGED.search(text):
        return match[0], TaggedArguments(*match.groups())
    return json.dumps(_ARGUMENTS), None


def reasoning_tags(renderer: MessageRenderer) -> ReasoningTags | None:
    """The pair of tags that the template puts past reasoning in. Some keep it only with a call."""
    fields = dict.fromkeys(("reasoning", "reasoning_content"), "probe_reasoning")
    match = _REASONING.search(_answered(renderer, tool_calls=[_CALL], **fields))
    return ReasoningTags(match[1], match[3]) if match else None


def _answered(renderer: MessageRenderer, **fields: object) -> str:
    return renderer.probe([QUESTION, {"role": "assistant", "content": [""]} | fields])
