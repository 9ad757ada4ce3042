"""A checkpoint's chat template, as transformers would find and run it."""

import contextlib
import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox
from jinja2.nodes import Node
from jinja2.parser import Parser

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.disk_cache import disk_cached
from triptych.runners.loading.inquiry import ask, cache_kind

Json = dict[str, Any]

RESERVED_VARIABLES = ("messages", "add_generation_prompt", "tools", "documents")
# Templates call Python's own methods on whatever they are given.
RENDERING_ERRORS = (
    *(jinja2.TemplateError, TypeError, ValueError),
    *(ArithmeticError, LookupError, AttributeError),
)


class TemplateRefusedError(Exception):
    """The template cannot render these messages."""


class ChatTemplate:
    """Renders messages with a Jinja template, in a sandbox."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._template = _compile(source)
        self._named_tokens = named_tokens
        used = jinja2.meta.find_undeclared_variables(self._template.environment.parse(source))
        self.variables = used - {*RESERVED_VARIABLES, *named_tokens}

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        context = {"add_generation_prompt": False, "tools": tools, "documents": None}
        try:
            return self._template.render(
                {**context, **self._named_tokens, **variables}, messages=messages
            )
        except RENDERING_ERRORS as error:
            raise TemplateRefusedError(str(error)) from None


def processor_template(checkpoint: Checkpoint) -> str | None:
    """The template that transformers' processor would read. Here the older files win."""
    for name in ("processor_config.json", "chat_template.json"):
        if isinstance(source := checkpoint.read_json(name).get("chat_template"), str):
            return source
    return _read_jinja(checkpoint, "chat_template.jinja")


def default_processor_template(checkpoint: Checkpoint) -> str | None:
    """The template that a processor's class has for checkpoints with none, as Qwen2-Audio's has."""
    kind = f"{cache_kind(_class_template, 1)} {checkpoint.config.get('model_type')}"
    source: str | None = disk_cached(kind, [], lambda: ask(_class_template, checkpoint.folder))
    return source


def _class_template(folder: Path) -> str | None:
    from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING

    # A model may have no processor, or one that has no default or needs a missing package.
    with contextlib.suppress(KeyError, AttributeError, ImportError):
        processor = PROCESSOR_MAPPING[CONFIG_MAPPING[Checkpoint(folder).config["model_type"]]]
        return str(processor.default_chat_template.fget(None))
    return None


def tokenizer_template(checkpoint: Checkpoint, name: str = "default") -> str | None:
    """The template that transformers' tokenizer would read. Some have a second, "tool_use"."""
    if default := _read_jinja(checkpoint, "chat_template.jinja"):
        other = f"additional_chat_templates/{name}.jinja"
        return default if name == "default" else _read_jinja(checkpoint, other)
    stated = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    if isinstance(stated, list):
        stated = {entry.get("name"): entry.get("template") for entry in stated}
    return (stated if isinstance(stated, dict) else {"default": stated}).get(name)


def _read_jinja(checkpoint: Checkpoint, name: str) -> str | None:
    path = checkpoint.folder / name
    try:
        return path.read_text(encoding="utf-8") if path.exists() else None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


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
