"""Renders chat messages into tokens, and places media units among them."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox
from jinja2.nodes import Node
from jinja2.parser import Parser

from triptych.runners.errors import SetupError
from triptych.runners.models.family import Family
from triptych.runners.request import Item, Unit
from triptych.services.gateway.cutter import Cut
from triptych.services.gateway.errors import invalid
from triptych.services.gateway.validation import Turn
from triptych.services.gateway.vocabulary import Vocabulary

log = logging.getLogger(__name__)

OUR_VARIABLES = ("messages", "add_generation_prompt", "tools", "documents")
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}Assistant:"
)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    items: tuple[Item, ...]


class PromptWriter:
    def __init__(self, family: Family, vocabulary: Vocabulary) -> None:
        self._vision, self._vocabulary = family.vision, vocabulary
        source = vocabulary.chat_template
        if family.vision:  # The processor's own template comes first.
            source = family.checkpoint.read_json("chat_template.json").get("chat_template", source)
        if not source and family.vision:
            raise SetupError(f"{family.checkpoint.folder} has no chat template")
        if not source:
            log.warning('The checkpoint has no chat template; messages become "Role: text" lines.')
        self._template = _compile(source := source or PLAIN_TEMPLATE)
        used = jinja2.meta.find_undeclared_variables(self._template.environment.parse(source))
        self._variables = used - {*OUR_VARIABLES, *vocabulary.named_tokens}

    def write_raw(self, text: str) -> Prompt:
        return Prompt(self._vocabulary.encode(self._vocabulary.escape(text), True), ())

    def write(
        self,
        turns: Sequence[Turn],
        cuts: Sequence[Cut],
        variables: Mapping[str, object] | None = None,
    ) -> Prompt:
        """`cuts` has an entry for each picture in the turns, in order."""
        vision, vocabulary = self._vision, self._vocabulary
        given = {
            k: vocabulary.escape(v) if isinstance(v, str) else v
            for k, v in (variables or {}).items()
        }
        for name in given.keys() - self._variables:
            known = ", ".join(sorted(self._variables)) or "none"
            raise invalid(
                "chat_template_kwargs", f"the template has no {name[:80]!r}; it has {known}"
            )
        try:
            text = self._template.render(
                messages=[self._message(turn) for turn in turns],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **vocabulary.named_tokens,
                **given,
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None
        if vision is None:
            return Prompt(vocabulary.encode(text), ())

        first, *rest = text.split(vision.placeholder)
        if len(rest) != len(cuts):
            raise invalid("messages", f"the chat template placed {len(rest)} of {len(cuts)} images")
        pairs = zip(cuts, rest, strict=True)
        text = first + "".join(vision.expand(cut.layout) + after for cut, after in pairs)
        # As in transformers' processors, the tokenizer adds a start token if the template has not.
        start_token = vocabulary.named_tokens.get("bos_token")
        tokens = vocabulary.encode(text, not (start_token and text.startswith(start_token)))

        placeholder, size = vocabulary.id_of(vision.placeholder), vision.unit_tokens
        starts = iter([i for i, token in enumerate(tokens) if token == placeholder][::size])
        items = [
            Item(
                tuple(Unit(h, at, at + size) for h, at in zip(c.hashes, starts, strict=False)),
                c.layout,
            )
            for c in cuts
        ]
        return Prompt(tokens, tuple(items))

    def _message(self, turn: Turn) -> dict[str, Any]:
        escape = self._vocabulary.escape
        if self._vision is None:
            return {"role": turn.role, "content": escape("\n".join(map(str, turn.parts)))}
        content = [
            {"type": "text", "text": escape(part)} if isinstance(part, str) else {"type": "image"}
            for part in turn.parts
        ]
        return {"role": turn.role, "content": content}


class _GenerationTag(jinja2.ext.Extension):
    """Templates mark answers with {% generation %} for training. Here the mark does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that templates written for transformers expect."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda x, **kw: json.dumps(x, **{"ensure_ascii": False} | kw)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise SetupError(f"the checkpoint's chat template is broken: {error}") from None
