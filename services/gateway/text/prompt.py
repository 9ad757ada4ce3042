"""Renders chat messages into tokens, and places media units among them."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from triptych.runners.media import Kind, Plan
from triptych.runners.models.family import Family
from triptych.runners.request import Item, Unit
from triptych.services.gateway.errors import invalid
from triptych.services.gateway.text import tools
from triptych.services.gateway.text.sections import THINK, THOUGHT, Outline
from triptych.services.gateway.text.template import ChatTemplate, Json, RefusedError
from triptych.services.gateway.validation import Conversation, MediaPart, Turn
from triptych.services.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    items: tuple[Item, ...] = ()
    outline: Outline = field(
        default_factory=Outline
    )  # What it leaves open of the model's reasoning.


class PromptWriter:
    def __init__(self, family: Family, vocabulary: Vocabulary) -> None:
        self._vision, self._vocabulary = family.vision, vocabulary
        self._template = template = ChatTemplate(family, vocabulary)
        self._thinks = THOUGHT in vocabulary.added or THOUGHT in template.source
        self._native_calls = tools.native_syntax(template)
        self.calls = self._native_calls or tools.PLAIN_SYNTAX
        # How to ask for each kind's marker. Some templates know only pictures.
        markers = self._vision.markers if self._vision else {}
        self._parts: dict[Kind, Json | str] = {
            kind: {"type": kind} if self._shows("user", kind, marker) else marker
            for kind, marker in markers.items()
        }
        self._marker = re.compile("|".join(map(re.escape, markers.values())) or "(?!)")
        self._results_show = all(self._shows("tool", *pair) for pair in markers.items())

    def _shows(self, role: str, kind: Kind, marker: str) -> bool:
        earlier = [{"role": "user", "content": ["?"]}] * (role != "user")
        return marker in self._template.probe(
            [*earlier, {"role": role, "content": [{"type": kind}]}]
        )

    def write_raw(self, text: str) -> Prompt:
        return Prompt(self._vocabulary.encode(self._vocabulary.escape(text), True))

    def write(
        self, chat: Conversation, files: Sequence[tuple[Plan, Sequence[bytes]]] = ()
    ) -> Prompt:
        """`files` has the plan and the hashes of each media part, in order."""
        vision, vocabulary, text = self._vision, self._vocabulary, self._render(chat)
        thinks = self._thinks and not text.rstrip().endswith(THOUGHT)
        outline = Outline(thinks, thinks and text.rstrip().endswith(THINK))
        if vision is None:
            return Prompt(vocabulary.encode(text), (), outline)

        first, *rest = self._marker.split(text)
        if len(rest) != len(files):
            raise invalid("messages", f"the chat template placed {len(rest)} of {len(files)} files")
        text = first + "".join(p.text + after for (p, _), after in zip(files, rest, strict=True))
        # As in transformers' processors, the tokenizer adds a start token if the template has not.
        start_token = vocabulary.named_tokens.get("bos_token")
        tokens = vocabulary.encode(text, not (start_token and text.startswith(start_token)))

        placeholders = set(map(vocabulary.id_of, vision.placeholders))
        positions, items = (i for i, token in enumerate(tokens) if token in placeholders), []
        for plan, hashes in files:
            spans, layout = vision.place(plan, list(itertools.islice(positions, plan.tokens)))
            units = (Unit(mm_hash, *span) for mm_hash, span in zip(hashes, spans, strict=True))
            items.append(Item(tuple(units), layout))
        return Prompt(tokens, tuple(items), outline)

    def _render(self, chat: Conversation) -> str:
        escape = self._vocabulary.escape_json
        for name in chat.variables.keys() - self._template.variables:
            known = ", ".join(sorted(self._template.variables)) or "none"
            cause = f"the template has no {name[:80]!r}; it has {known}"
            raise invalid("chat_template_kwargs", cause)
        messages, offered = list(map(self._message, chat.turns)), escape(chat.tools) or None
        if not self._native_calls:
            callable_ = [t for t in offered or () if t["function"]["name"] in chat.callable]
            messages, offered = tools.as_text(messages, callable_), None
        elif not self._results_show:
            messages = tools.with_media_apart(messages, self._parts.values())
        try:
            return self._template.render(messages, offered, escape(chat.variables))
        except RefusedError as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None

    def _message(self, turn: Turn) -> Json:
        escape = self._vocabulary.escape_json
        content = [
            self._parts[part.kind] if isinstance(part, MediaPart) else escape(part)
            for part in turn.parts
        ]
        return {"role": turn.role, "content": content} | dict(escape(turn.extras))
