"""Hands each role's content to a chat template in the form that the template reads.

One template wants a string where another wants a list of parts, and given the wrong form it may
write a Python repr, or nothing, with no error. Only rendering shows which it is.

Until it is rendered, a message's content is a list of strings and parts like {"type": "image"}.
"""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from triptych.runners.interface.media import Modality
from triptych.services.tokenizer.chat_template import ChatTemplate, Json, TemplateRefusedError

PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "listed_name",
            "description": "?",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
PROBE_ID = "probeid00"
QUESTION: Json = {"role": "user", "content": ["?"]}
# `keeps` puts these in the place of texts. They survive a change of case, and any quoting.
_MARK = "~{}~".format
_MARKS = r"~\d+~"


def probe_call(arguments: Json) -> Json:
    function = {"name": "probe_name", "arguments": arguments}
    return {"id": PROBE_ID, "type": "function", "function": function}


def probe_exchange(said: str, result: list[str | Json]) -> list[Json]:
    """A question, an assistant's call with the text that it `said`, and the call's result."""
    call = {"role": "assistant", "content": [said], "tool_calls": [probe_call({"a": 1})]}
    return [QUESTION, call, {"role": "tool", "content": result, "tool_call_id": PROBE_ID}]


def marker_pattern(markers: Mapping[Modality, str]) -> re.Pattern[str]:
    longest_first = sorted(markers.values(), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def join_texts(parts: list[str | Json], separator: str) -> list[str | Json]:
    """Makes one text of each run of texts."""
    joined: list[str | Json] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        group = list(run)
        joined += [separator.join(map(str, group))] if is_text else group
    return joined


@dataclass(frozen=True)
class ContentForm:
    """How a role's content is handed to a template."""

    is_list: bool
    separator: str | None  # This joins texts that follow each other. None keeps them apart.


STRING = ContentForm(False, "\n")
PARTS = ContentForm(True, None)
JOINED_PARTS = ContentForm(True, "\n")  # For a template that reads only the first part.
GLUED_PARTS = ContentForm(True, "")  # For one that trims each part, and so runs words together.


class MessageRenderer:
    """Renders messages with a template, each role in the form that probing has found for it.

    A form may depend on whether tools are offered, so a renderer serves only one of those cases.
    """

    def __init__(
        self, template: ChatTemplate, markers: Mapping[Modality, str], with_tools: bool
    ) -> None:
        self._template = template
        self._probe_tools = PROBE_TOOLS if with_tools else None
        self._markers = markers
        self._marker = marker_pattern(markers)
        self._forms: dict[str, ContentForm] = {}
        # A file is a typed part if the template renders that, and else its marker as text.
        self._markers_as_text: dict[str, str] = {}
        forms = (PARTS, JOINED_PARTS, STRING) if markers else (STRING, PARTS, JOINED_PARTS)
        texts: list[str | Json] = ["probe_one ", "probe_two"]
        probes: dict[str, list[Json]] = {
            "user": [{"role": "user", "content": texts}],
            "system": [{"role": "system", "content": texts}, QUESTION],
            "assistant": [QUESTION, {"role": "assistant", "content": texts}, QUESTION],
            "tool": probe_exchange("", texts),
        }
        for role, messages in probes.items():
            for form in (*forms, forms[0]):  # If none will do, the first stands.
                self._forms[role] = form
                if self.keeps(messages):
                    break
            if "probe_oneprobe_two" in self.probe(messages):
                self._forms[role] = GLUED_PARTS
        self._markers_as_text = {
            kind: marker
            for kind, marker in markers.items()
            if not self.keeps([{"role": "user", "content": [{"type": kind.value}, "?"]}])
        }

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        messages = [message | {"content": self._content(message)} for message in messages]
        return self._template.render(messages, tools, variables)

    def probe(self, messages: list[Json]) -> str:
        """Renders a conversation, or returns "" if the template refuses it."""
        try:
            return self.render(messages, self._probe_tools, {})
        except TemplateRefusedError:
            return ""

    def keeps(self, messages: list[Json], variables: Json | None = None) -> bool:
        """Whether the template renders every text, file and call in a conversation of this shape.

        Marks stand in for the texts, since a template may rightly trim or quote the real ones.
        """
        marks: list[str] = []

        def marked(part: str | Json) -> str | Json:
            if not isinstance(part, str) or not part.strip():
                return part
            marks.append(_MARK(len(marks)))
            return marks[-1]

        outline: list[Json] = [m | {"content": list(map(marked, m["content"]))} for m in messages]
        for message in (m for m in outline if "tool_calls" in m):
            message["tool_calls"] = [
                call | {"function": {"name": marked("?"), "arguments": {"a": 1}}}
                for call in message["tool_calls"]
            ]
        parts = (part for message in messages for part in message["content"])
        files = Counter(self._markers[part["type"]] for part in parts if not isinstance(part, str))
        try:
            text = self.render(outline, self._probe_tools, variables or {})
        except TemplateRefusedError:
            return False
        return (
            set(re.findall(_MARKS, text)).issuperset(marks)
            and Counter(self._marker.findall(text)) >= files
            and not re.search(f"""text['"]: ?['"]{_MARKS}""", text)  # A list's repr, or its JSON.
        )

    def _content(self, message: Json) -> str | list[Json]:
        form = self._forms[message["role"]]
        parts = message["content"]
        if "tool_calls" in message and not any(parts):
            return ""  # A template would take a list of one empty text for something said.
        if form.separator is not None:
            parts = join_texts(parts, form.separator)
        parts = [
            p if isinstance(p, str) else self._markers_as_text.get(p["type"], p) for p in parts
        ]
        if not form.is_list and all(isinstance(part, str) for part in parts):
            return "".join(parts)
        return [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
