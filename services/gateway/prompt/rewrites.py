"""Rewrites a conversation that a chat template would refuse, or lose a part of, as it stands."""

import itertools
import json
from collections.abc import Iterator

from triptych.services.gateway.prompt.content import join_texts
from triptych.services.tokenizer.chat_template import Json

# The tags that `tools_as_text` writes.
TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
INSTRUCTIONS = """You can use these tools:
{tools}
To use one, write <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call> and stop. \
Its result will come in a <tool_response>.

"""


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


def move_tool_media(messages: list[Json]) -> list[Json]:
    """Moves tool results' files to a user's message after them, for templates that need text."""
    moved: list[Json] = []
    files: list[object] = []
    for message, after in zip(messages, [*messages[1:], {"role": ""}], strict=True):
        if message["role"] == "tool":
            files += [part for part in message["content"] if not isinstance(part, str)]
            message = message | {"content": [p for p in message["content"] if isinstance(p, str)]}
        moved.append(message)
        if files and after["role"] != "tool":
            moved.append({"role": "user", "content": files})
            files = []
    return moved


def text_before_calls(messages: list[Json]) -> list[Json]:
    """Gives what an assistant says beside its calls a message of its own."""
    apart: list[Json] = []
    for message in messages:
        if "tool_calls" in message and any(message["content"]):
            apart.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": [""]}
        apart.append(message)
    return apart


def one_call_a_message(messages: list[Json]) -> list[Json]:
    """Turns calls that were made together into calls in turn, each followed by its result."""
    single: list[Json] = []
    waiting: dict[int, Json] = {}  # The last message's calls that have not been written yet.
    for message in messages:
        if message["role"] == "tool":
            answered = (i for i, m in waiting.items() if _call_id(m) == message["tool_call_id"])
            if waiting:
                single.append(waiting.pop(next(answered, next(iter(waiting)))))
            single.append(message)
            continue
        single += waiting.values()
        waiting = {}
        if len(calls := message.get("tool_calls", ())) < 2:
            single.append(message)
            continue
        for index, call in enumerate(calls):
            said = {"role": "assistant", "content": [""]} if index else message
            waiting[index] = said | {"tool_calls": [call]}
    return [*single, *waiting.values()]


def plainer_conversations(messages: list[Json]) -> Iterator[list[Json]]:
    """Yields a conversation, and then ever plainer forms of it, down to turns of two roles."""
    yield messages
    yield (messages := _merge_turns(messages))
    yield (messages := _merge_turns([messages[0], *map(_system_as_user, messages[1:])]))
    yield (messages := _merge_turns(list(map(_system_as_user, messages))))
    yield _merge_turns(tools_as_text(messages, []))


def _system_as_user(message: Json) -> Json:
    return message | {"role": "user"} if message["role"] == "system" else message


def _merge_turns(messages: list[Json]) -> list[Json]:
    """Makes one message of each run that has one role, but for calls and their results."""
    merged: list[Json] = []
    for role, group in itertools.groupby(messages, lambda m: "tool_calls" not in m and m["role"]):
        run = list(group)
        if role and role != "tool" and len(run) > 1:
            parts = [part for message in run for part in message["content"]]
            run = [run[-1] | {"content": join_texts(parts, "\n\n")}]
        merged += run
    return merged


def _call_id(message: Json) -> str:
    return str(message["tool_calls"][0]["id"])


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
