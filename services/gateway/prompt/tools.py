"""How a model writes tool calls, and how tools reach a model whose template has none."""

import json
import re
from collections.abc import Collection

from triptych.services.gateway.prompt.template import ChatTemplate, Json
from triptych.services.gateway.request.output_format import ToolCallSyntax

PLAIN_SYNTAX = ToolCallSyntax(
    opening='<tool_call>{"name": "',
    middle='", "arguments": ',
    between='}</tool_call>\n<tool_call>{"name": "',
    closing="}</tool_call>",
)
INSTRUCTIONS = """You can use these tools:
{tools}
To use one, write <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call> and stop. \
Its result will come in a <tool_response>.

"""

_NAME, _ARGUMENTS, _ID, _TEXT = "probe_name", {"probe": 1}, "probeid00", "probe_text"


def native_syntax(template: ChatTemplate) -> ToolCallSyntax | None:
    """Learns a template's syntax of tool calls by rendering one.

    Returns None unless the template lists tools and writes calls as JSON.
    """
    schema = {"type": "object", "properties": {}}
    function = {"name": "listed_name", "description": "?", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

    def answered(**fields: object) -> str:
        question = {"role": "user", "content": ["?"]}
        return template.probe([question, {"role": "assistant", "content": [""]} | fields], tools)

    head, _, tail = answered(content=[_TEXT]).partition(_TEXT)

    def pieces(calls: int) -> list[str]:
        text = answered(tool_calls=[call] * calls).replace(f', "id": "{_ID}"', "")
        if not (text.startswith(head.rstrip()) and text.endswith(tail)):
            return []
        text = text.removeprefix(head.rstrip()).removesuffix(tail).lstrip()
        return re.split(f"{_NAME}(.*?){re.escape(json.dumps(_ARGUMENTS))}", text, flags=re.DOTALL)

    one, two = pieces(1), pieces(2)
    if "listed_name" not in head or len(one) != 3 or not one[0] or _ID in "".join(one):
        return None
    return ToolCallSyntax(one[0], one[1], two[2] if len(two) == 5 else None, one[2])


def tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Rewrites tools, calls and results as text, in the roles that every template knows."""
    plain: list[Json] = []
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        content = list(message["content"])
        calls = (_to_json(call["function"]) for call in message.get("tool_calls", ()))
        if written := "\n".join(f"<tool_call>{call}</tool_call>" for call in calls):
            content = [*filter(None, content), written]
        if message["role"] != "tool":
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(kept | {"content": content})
            continue
        if before["role"] != "tool":
            plain.append({"role": "user", "content": []})
        plain[-1]["content"] += ["<tool_response>", *content, "</tool_response>"]
    if tools:
        listed = "\n".join(_to_json(tool["function"]) for tool in tools)
        plain[0]["content"].insert(0, INSTRUCTIONS.format(tools=listed))
    return plain


def move_tool_media(messages: list[Json], media: Collection[object]) -> list[Json]:
    """Moves tool results' files to a user's message after them, for templates that need text."""
    moved: list[Json] = []
    files: list[object] = []
    for message, after in zip(messages, [*messages[1:], {"role": ""}], strict=True):
        if message["role"] == "tool":
            files += [part for part in message["content"] if part in media]
            message = message | {"content": [p for p in message["content"] if p not in media]}
        moved.append(message)
        if files and after["role"] != "tool":
            moved.append({"role": "user", "content": files})
            files = []
    return moved


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
