"""Checks a request once, into a type that the rest of the gateway can trust."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.media import Modality
from triptych.services.config.settings import Limits, Settings
from triptych.services.gateway.request.complexity import check_json
from triptych.services.gateway.request.errors import RequestError, invalid
from triptych.services.gateway.request.sampling import (
    MAX_CHOICES,
    SamplingOptions,
    check_token_ids,
    read_sampling,
)

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# The fields of a message that only one role may set.
FIELD_ROLES = {"tool_calls": "assistant", "reasoning": "assistant", "tool_call_id": "tool"}
MAX_VARIABLES_LENGTH = 16_384
MAX_TOOLS = 128
QUICKLY_VALIDATED_BYTES = 32 << 10  # A larger request is validated on a thread.
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_GRAMMAR_LENGTH = 1 << 20
NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'

T = TypeVar("T")
Json = dict[str, Any]
ToolSchemas = dict[str, tuple[Json, bool]]  # By name: a schema, and whether it is strict.


@dataclass(frozen=True)
class MediaPart:
    """An image, a video or a sound in a request. `field` is its path there, for error messages."""

    field: str
    kind: Modality
    source: bytes | str  # A file, a URL or a handle.
    low_detail: bool = False
    is_handle: bool = False


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: tuple[str | MediaPart, ...]
    extras: Json = field(default_factory=dict)  # Other fields, as chat templates name them.


@dataclass(frozen=True)
class Conversation:
    """The messages, variables and tools that a chat template renders."""

    messages: Sequence[ChatMessage]
    variables: Json = field(default_factory=dict)
    tools: list[Json] = field(default_factory=list)  # The tools are in OpenAI's shape.
    # The tools that `tool_choice` allows.
    allowed_tools: ToolSchemas = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str = ""
    default_variables: Json = field(default_factory=dict)  # The config's. The request's win.

    @property
    def files(self) -> list[MediaPart]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, MediaPart)]

    def with_pages(self, counts: Sequence[int]) -> "Conversation":
        """Repeats each file's part, once for each of its pages."""
        count = iter(counts)
        messages = []
        for message in self.messages:
            runs = ([p] * (next(count) if isinstance(p, MediaPart) else 1) for p in message.parts)
            messages.append(replace(message, parts=tuple(part for run in runs for part in run)))
        return replace(self, messages=messages)


@dataclass(frozen=True)
class Constraint:
    """A structured-output constraint: a JSON schema, a regex, a grammar or a list of choices."""

    kind: str  # The field of the API's Constraint that was set.
    value: Any


@dataclass(frozen=True)
class ChatRequest:
    """A validated request to generate, from a chat or from a raw prompt."""

    conversation: Conversation
    raw_prompts: Sequence[str | list[int]]  # In place of the conversation, but for its files.
    characters: int  # The size of the conversation's text, for a check before it is tokenized.
    sampling: SamplingOptions
    constraint: Constraint | None
    must_call: bool
    single_call: bool
    add_special_tokens: bool | None
    parse_special_tokens: bool
    truncate_prompt_tokens: int
    returns_prompt: bool
    least_answer: int  # The room that the context must have after a prompt.


def validate(request: api.GenerateRequest, model: api.ModelInfo, settings: Settings) -> ChatRequest:
    raw = _raw_prompts(request, model)
    if not raw and not request.messages:
        raise invalid("messages", "must not be empty")
    if not re.fullmatch("[!-~]{0,128}", request.request_id):
        raise invalid("request_id", "must be up to 128 visible ASCII characters")
    kept = request.truncate_prompt_tokens
    if kept < -1:
        raise invalid("truncate_prompt_tokens", f"must be -1 or more, not {kept}")
    reader = _JsonReader(settings.limits)
    chat = _conversation(request, model, reader, settings.chat_template_kwargs)
    returns_prompt = request.return_prompt or request.sampling.HasField("prompt_logprobs")
    sampling = read_sampling(request.sampling, model, returns_prompt)
    if len(raw) * sampling.choices > MAX_CHOICES:
        raise invalid("prompt", f"all prompts together may have at most {MAX_CHOICES} answers")
    constraint = _constraint(request, reader)
    if constraint or chat.allowed_tools:
        for name in ("ignore_eos", "allowed_token_ids"):
            if getattr(request.sampling, name):
                raise invalid(name, "cannot be used with a constraint or tools")
    texts = (part for m in chat.messages for part in (*m.parts, m.extras.get("reasoning")))
    characters = (
        sum(len(text) + 1 for text in texts if isinstance(text, str))
        + sum(tool.ByteSize() for tool in request.tools)
        + sum(call.ByteSize() for m in request.messages for call in m.tool_calls)
    )
    # A default max_tokens is cut to fit the context, and so needs no room.
    required = 0 if request.fit_max_tokens else request.sampling.max_tokens
    return ChatRequest(
        conversation=chat,
        raw_prompts=raw,
        characters=characters,
        sampling=sampling,
        constraint=constraint,
        must_call=request.tool_choice.mode == api.ToolChoice.MODE_REQUIRED,
        single_call=request.tool_choice.single,
        add_special_tokens=_given(request, "add_special_tokens", None),
        parse_special_tokens=_given(request, "parse_special_tokens", settings.parse_special_tokens),
        truncate_prompt_tokens=kept,
        returns_prompt=returns_prompt,
        least_answer=required or request.sampling.min_tokens or 1,
    )


def _given(request: Any, name: str, default: T) -> bool | T:
    return bool(getattr(request, name)) if request.HasField(name) else default


def _conversation(
    request: api.GenerateRequest, model: api.ModelInfo, reader: "_JsonReader", defaults: Json
) -> Conversation:
    messages = [
        _message(f"messages[{i}]", m, model, reader) for i, m in enumerate(request.messages)
    ]
    if request.prompt_files:
        messages = [_prompt_as_message(request, model)]
    tools, allowed = _tools(request, reader)
    continues = request.continue_final_message
    effort = request.reasoning_effort
    opens_turn = _given(request, "add_generation_prompt", not continues)
    if continues and opens_turn:
        raise invalid("continue_final_message", "cannot be used with add_generation_prompt")
    if continues and not (messages and isinstance(messages[-1].parts[-1], str)):
        raise invalid("continue_final_message", "needs a last message that ends in text")
    if effort and effort not in REASONING_EFFORTS:
        cause = f"must be one of {', '.join(REASONING_EFFORTS)}, not {effort[:40]!r}"
        raise invalid("reasoning_effort", cause)
    return Conversation(
        messages=messages,
        variables=_variables(request.chat_template_kwargs, reader),
        tools=tools,
        allowed_tools=allowed,
        add_generation_prompt=opens_turn,
        continue_final_message=continues,
        reasoning_effort=effort,
        default_variables=defaults,
    )


def _prompt_as_message(request: api.GenerateRequest, model: api.ModelInfo) -> ChatMessage:
    """A prompt's files and text. This message is rendered unless the text is templated already."""
    if not request.prompt.text or request.prompts:
        raise invalid("prompt_files", "needs one prompt, of text")
    if any(part.HasField("text") for part in request.prompt_files):
        raise invalid("prompt_files", "must be files, and no text")
    files = media_parts("prompt_files", request.prompt_files, model)
    return ChatMessage("user", (*files, request.prompt.text))


class _JsonReader:
    """Parses the JSON within a request's strings, all of which shares one `limits.values`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._values = 0

    def object(self, path: str, text: str) -> Json:
        self._values = check_json(text.encode(), self._limits, self._values)
        try:
            value = json.loads(text)
            # Half a surrogate pair is no text, and NaN is no JSON.
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except ValueError as error:
            raise invalid(path, f"must be a JSON object: {error!s:.200}") from None
        if not isinstance(value, dict):
            raise invalid(path, "must be a JSON object")
        return value


def _raw_prompts(request: api.GenerateRequest, model: api.ModelInfo) -> list[str | list[int]]:
    prompts = [request.prompt, *request.prompts] if request.HasField("prompt") else request.prompts
    chats = request.messages or request.chat_template_kwargs or request.tools
    for prompt in prompts:
        if chats or prompt.content or prompt.messages or (prompt.text and prompt.token_ids):
            raise invalid("prompt", "takes text or token ids, and no messages, tools or variables")
        if not prompt.text and not prompt.token_ids:
            raise invalid("prompt", "must not be empty")
        check_token_ids("prompt", prompt.token_ids, model)
    return [prompt.text or list(prompt.token_ids) for prompt in prompts]


def _variables(text: str, reader: _JsonReader) -> Json:
    if len(text) > MAX_VARIABLES_LENGTH:
        raise invalid("chat_template_kwargs", f"must be within {MAX_VARIABLES_LENGTH} characters")
    variables = reader.object("chat_template_kwargs", text) if text else {}
    if any(isinstance(value, list | dict) for value in variables.values()):
        raise invalid("chat_template_kwargs", "must be an object of strings, numbers and booleans")
    return variables


def _constraint(request: api.GenerateRequest, reader: _JsonReader) -> Constraint | None:
    given = {field.name: value for field, value in request.constraint.ListFields()}
    if not given:
        return None
    kind, *others = given
    if others:
        raise invalid(others[0], f"cannot be used with {kind}")
    value = given[kind]
    if request.constraint.ByteSize() > MAX_GRAMMAR_LENGTH:
        raise invalid(kind, f"must be within {MAX_GRAMMAR_LENGTH} bytes")
    return Constraint(kind, reader.object(kind, value) if kind == "json_schema" else value)


def _tools(request: api.GenerateRequest, reader: _JsonReader) -> tuple[list[Json], ToolSchemas]:
    choice = request.tool_choice
    tools = []
    schemas: ToolSchemas = {}
    size = sum(tool.ByteSize() for tool in request.tools)
    if len(request.tools) > MAX_TOOLS or size > MAX_GRAMMAR_LENGTH:
        raise invalid("tools", f"must be at most {MAX_TOOLS}, within {MAX_GRAMMAR_LENGTH} bytes")
    for index, tool in enumerate(request.tools):
        if not re.fullmatch(r"[\w.-]{1,64}", tool.name, re.ASCII) or tool.name in schemas:
            cause = "must be its own, of up to 64 letters, digits, underscores, dots and hyphens"
            raise invalid(f"tools[{index}].name", cause)
        schema = reader.object(f"tools[{index}].parameters", tool.parameters or NO_ARGUMENTS)
        if schema.get("type", "object") != "object":
            raise invalid(f"tools[{index}].parameters", "must describe an object")
        function = {"name": tool.name, "description": tool.description, "parameters": schema}
        tools.append({"type": "function", "function": function})
        schemas[tool.name] = schema, tool.strict
    if choice.mode not in api.ToolChoice.Mode.values():
        raise invalid("tool_choice", f"the mode {choice.mode} is unknown")
    if choice.mode == api.ToolChoice.MODE_REQUIRED and not tools:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    for name in set(choice.names) - schemas.keys():
        raise invalid("tool_choice", f"{name[:80]!r} is not among the tools")
    names = () if choice.mode == api.ToolChoice.MODE_NONE else choice.names or schemas
    return tools, {name: schemas[name] for name in names}


def _message(
    path: str, message: api.Message, model: api.ModelInfo, reader: _JsonReader
) -> ChatMessage:
    role = ROLES.get(message.role)
    if role is None:
        cause = f"must be one of {', '.join(ROLES)}, not {message.role[:40]!r}"
        raise invalid(f"{path}.role", cause)
    for name, owner in FIELD_ROLES.items():
        if getattr(message, name) and role != owner:
            raise invalid(f"{path}.{name}", f"is only for the role {owner}")
    extras: Json = {"tool_call_id": message.tool_call_id} if role == "tool" else {}
    if message.reasoning:
        extras |= dict.fromkeys(("reasoning", "reasoning_content"), message.reasoning)
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": _past_arguments(call.arguments, reader)}
        tool_call = {"id": call.id, "type": "function", "function": function}
        extras.setdefault("tool_calls", []).append(tool_call)
    return ChatMessage(role, read_parts(f"{path}.content", message.content, model) or ("",), extras)


def read_messages(
    path: str, messages: Sequence[api.Message], model: api.ModelInfo, limits: Limits
) -> list[ChatMessage]:
    reader = _JsonReader(limits)
    return [_message(f"{path}[{i}]", message, model, reader) for i, message in enumerate(messages)]


def read_parts(
    path: str, parts: Sequence[api.Part], model: api.ModelInfo
) -> tuple[str | MediaPart, ...]:
    return tuple(
        part.text if part.HasField("text") else _media_part(f"{path}[{index}]", part, model)
        for index, part in enumerate(parts)
    )


def _past_arguments(text: str, reader: _JsonReader) -> Json:
    """A model wrote these, and may have been cut off. Templates need an object all the same."""
    try:
        return reader.object("", text or "{}")
    except RequestError as error:
        if error.reason != api.ErrorDetail.REASON_INVALID_REQUEST:
            raise
        return {"unparsed_arguments": text}


def media_parts(path: str, parts: Sequence[api.Part], model: api.ModelInfo) -> list[MediaPart]:
    return [_media_part(f"{path}[{index}]", part, model) for index, part in enumerate(parts)]


def _media_part(path: str, part: api.Part, model: api.ModelInfo) -> MediaPart:
    # A handle alone takes the place of a picture, or of a sound for a model that only hears.
    hears_only = Modality.AUDIO in model.modalities and Modality.IMAGE not in model.modalities
    kind = Modality(part.WhichOneof("kind") or (Modality.AUDIO if hears_only else Modality.IMAGE))
    file = getattr(part, kind)
    source = file.WhichOneof("source")
    if source is None and not part.handle:
        raise invalid(path, "must have text, a handle, or a file's data or url")
    if kind not in model.modalities:
        raise invalid(path, f"{model.name} takes only {' and '.join(model.modalities)}")
    if part.image.detail not in api.Detail.values():
        raise invalid(path, f"the detail {part.image.detail} is unknown")
    if source is None:
        return MediaPart(path, kind, part.handle, is_handle=True)
    return MediaPart(path, kind, getattr(file, source), part.image.detail == api.DETAIL_LOW)
