"""The tools of /v1/responses. A model knows only plain functions, so each tool becomes one."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import Json, OpenModel
from triptych.services.gateway.request.errors import invalid

MAX_NAME_LENGTH = 64
# The client runs these, and expects calls in forms that only OpenAI's models know.
CLIENT_RUN_TYPES = (
    *("apply_patch", "shell", "local_shell"),
    *("computer", "computer_use", "computer_use_preview"),
)
# The types that reach the model, each with the fields that a response repeats.
REPEATED_FIELDS = {
    "function": {"type", "name", "description", "parameters", "strict"},
    "custom": {"type", "name", "description", "format"},
    "namespace": {"type", "name", "description"},
}


class InputFormat(OpenModel):
    """The form of a custom tool's input."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Tool(OpenModel):
    """A function; a custom tool, which takes one text; or a hosted tool, which has no name."""

    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    format: InputFormat | None = None

    @property
    def is_hosted(self) -> bool:
        return not self.name and self.type not in (*REPEATED_FIELDS, *CLIENT_RUN_TYPES)

    def repeated(self) -> Json:
        return self.model_dump(include=REPEATED_FIELDS[self.type], exclude_none=True)


class TopLevelTool(Tool):
    """A tool, or a namespace of tools."""

    tools: list[Tool] = []

    def repeated(self) -> Json:
        if self.type != "namespace":
            return super().repeated()
        return super().repeated() | {"tools": [tool.repeated() for tool in self.tools]}


@dataclass(frozen=True)
class CallForm:
    """How the client expects a call of one of its tools."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def functions(path: str, tools: Sequence[TopLevelTool]) -> Iterator[tuple[api.Tool, CallForm]]:
    """Yields each function that the model may call. Hosted tools are left out."""
    for index, tool in enumerate(tools):
        place = f"{path}[{index}]"
        if tool.type == "namespace":
            for inner_index, inner in enumerate(tool.tools):
                yield _function(f"{place}.tools[{inner_index}]", inner, tool)
        elif not tool.is_hosted:
            yield _function(place, tool)


def _function(path: str, tool: Tool, namespace: Tool | None = None) -> tuple[api.Tool, CallForm]:
    if tool.type not in ("function", "custom"):
        raise invalid(f"{path}.type", f"{tool.type[:40]!r} is not supported")
    if not tool.name:
        raise invalid(f"{path}.name", "is required")
    form = CallForm(tool.name, namespace.name if namespace else "", tool.type == "custom")
    descriptions = [namespace.description if namespace else "", tool.description]
    schema = tool.parameters
    if form.is_custom:
        text: Json = {"type": "string"}
        if tool.format and tool.format.definition:
            descriptions.append(f"The input must match this {tool.format.syntax} grammar:")
            descriptions.append(tool.format.definition)
            if tool.format.syntax == "regex":
                text["pattern"] = f"^(?:{tool.format.definition})$"
        schema = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
    function = api.Tool(
        name=function_name(form.namespace, form.name),
        description="\n".join(filter(None, descriptions)),
        parameters=json.dumps(schema) if schema else "",
        strict=tool.strict,
    )
    return function, form


def function_name(namespace: str, name: str) -> str:
    """The name that the model sees. OpenAI allows no dot in a name, so it is no other tool's."""
    if not namespace:
        return name
    joined = f"{namespace}.{name}"
    if len(joined) <= MAX_NAME_LENGTH:
        return joined
    prefix = hashlib.sha256(joined.encode()).hexdigest()[:8] + "."
    return prefix + joined[len(prefix) - MAX_NAME_LENGTH :]


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text})


def custom_input(arguments: str) -> str:
    """A call that was cut off has no input, so that no client runs half of a command."""
    try:
        return str(json.loads(arguments)["input"])
    except (ValueError, KeyError):
        return ""
