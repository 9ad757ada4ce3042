"""Conversations that try a chat template, and a check that a prompt has lost nothing of one."""

import json
import re

from triptych.runners.interface.media import Modality
from triptych.services.gateway.request.validation import ChatMessage, Conversation, MediaPart

PICTURE = {"type": "image"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Tells", "parameters": CITY},
    }
]


def says(role, *parts, **fields):
    return {"role": role, "content": list(parts)} | fields


def calls(said, *cities):
    functions = {city: {"name": "weather", "arguments": {"city": city}} for city in cities}
    made = [{"id": id_, "type": "function", "function": f} for id_, f in functions.items()]
    return says("assistant", said, tool_calls=made)


def result(city, *parts):
    return says("tool", *parts, tool_call_id=city)


SYSTEM, ASKS = says("system", "Be brief"), says("user", "How warm")
LOOKS, ANSWERS = says("user", PICTURE, "What is it"), says("assistant", "A rocket")
AGAIN = says("user", "And now")
EXCHANGE = [calls("", "Lima"), result("Lima", "Mild today")]
# By name: the messages, and whether tools are offered.
CONVERSATIONS = {
    "question": ([ASKS], False),
    "system": ([SYSTEM, ASKS, ANSWERS, AGAIN], False),
    "pictures": ([LOOKS, ANSWERS, says("user", PICTURE, PICTURE, "And these")], False),
    "system and picture": ([SYSTEM, LOOKS], False),
    "tools": ([SYSTEM, ASKS], True),
    "tools and picture": ([SYSTEM, LOOKS], True),
    "result": ([SYSTEM, ASKS, *EXCHANGE], True),
    "after a result": ([ASKS, *EXCHANGE, ANSWERS, AGAIN], True),
    "result without tools": ([ASKS, *EXCHANGE, AGAIN], False),
    "text and calls": (
        [ASKS, calls("Let me see", "Lima", "Oslo"), result("Oslo", "Cold"), result("Lima", "Mild")],
        True,
    ),
    "picture in result": ([ASKS, calls("", "Lima"), result("Lima", "A map", PICTURE)], True),
    "parts": (
        [
            says("system", "Be brief ", "Be kind"),
            says("user", "First this ", "Then that", PICTURE, "Last"),
            says("assistant", "One thing ", "Another"),
            AGAIN,
            calls("", "Lima"),
            result("Lima", "Mild ", "Dry"),
        ],
        True,
    ),
    "two systems": ([SYSTEM, says("system", "Be kind"), ASKS], False),
    "late system": ([ASKS, ANSWERS, SYSTEM, AGAIN], False),
    "only system": ([SYSTEM], False),
    "picture in system": ([says("system", "Our logo", PICTURE), ASKS], False),
    "two questions": ([ASKS, AGAIN], False),
    "result without call": ([ASKS, ANSWERS, result("Lima", "Mild today")], True),
}


def without_pictures(messages):
    return [m | {"content": [p for p in m["content"] if p != PICTURE]} for m in messages]


def conversation(messages, with_tools):
    """As the gateway holds it, once validated."""

    def message(role, content, **extras):
        parts = (
            p if isinstance(p, str) else MediaPart("", Modality(p["type"]), b"") for p in content
        )
        return ChatMessage(role, tuple(parts), extras)

    allowed = {"weather": (CITY, False)} if with_tools else {}
    return Conversation([message(**m) for m in messages], {}, TOOLS * with_tools, allowed)


def assert_nothing_lost(prompt, messages, with_tools, marker):
    parts = [part for message in messages for part in message["content"]]
    for part in filter(lambda part: isinstance(part, str) and part, parts):
        assert prompt.count(part.strip()) == 1, part
        if part.endswith(" "):  # It has not run into the next.
            assert re.search(rf"{part.strip()}(\s|\\n)", prompt), part
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        assert call["function"]["arguments"]["city"] in prompt
    assert not marker or prompt.count(marker) == parts.count(PICTURE)
    assert ("Tells" in prompt) == with_tools
    for garbage in ("'type'", json.dumps({"type": "text"})[:-1], json.dumps(PICTURE)):
        assert garbage not in prompt
