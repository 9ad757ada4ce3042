"""A checkpoint's chat template, as transformers would run it."""

import json
import logging
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox
from jinja2.nodes import Node
from jinja2.parser import Parser

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.services.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Json = dict[str, Any]

RESERVED_VARIABLES = ("messages", "add_generation_prompt", "tools", "documents")
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}Assistant:"
)


class TemplateRefusedError(Exception):
    """The template cannot render these messages."""


class ChatTemplate:
    """Renders messages with a checkpoint's Jinja template, in a sandbox."""

    def __init__(
        self, family: ModelFamily, tokenizer: Tokenizer, source: str | None = None
    ) -> None:
        """A `source` from the config replaces the checkpoint's template."""
        self._takes_parts = family.processor is not None
        if not source and family.processor:  # The processor's own template comes first.
            source = family.checkpoint.read_json("chat_template.json").get("chat_template")
        source = source or tokenizer.chat_template
        if not source and family.processor:
            raise SetupError(f"{family.checkpoint.folder} has no chat template")
        if not source:
            log.warning('The checkpoint has no chat template; messages become "Role: text" lines.')
        self.source: str = source or PLAIN_TEMPLATE
        self._template, self._named_tokens = _compile(self.source), tokenizer.named_tokens
        used = jinja2.meta.find_undeclared_variables(self._template.environment.parse(self.source))
        self.variables = used - {*RESERVED_VARIABLES, *tokenizer.named_tokens}

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        """Renders messages, whose content is a list of strings and parts like {"type": "image"}."""
        context: Json = {"add_generation_prompt": True, "tools": tools, "documents": None}
        context |= self._named_tokens | variables
        try:
            messages = [message | {"content": self._content(message)} for message in messages]
            return self._template.render(context, messages=messages)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise TemplateRefusedError(str(error)) from None

    def probe(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        """Renders a finished conversation, or returns "" if the template refuses it."""
        try:
            return self.render(messages, tools, {"add_generation_prompt": False})
        except TemplateRefusedError:
            return ""

    def _content(self, message: Json) -> str | list[Json]:
        parts = message["content"]
        if not self._takes_parts:
            return "\n".join(parts)
        return [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]


class _GenerationTag(jinja2.ext.Extension):
    """Templates mark answers with {% generation %} for training. Here the mark does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compile(source: str) -> jinja2.Template:
    """Compiles a template with the settings and helpers that transformers gives it."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda x, **kw: json.dumps(x, **{"ensure_ascii": False} | kw)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise SetupError(f"the chat template is broken: {error}") from None
