"""The parts of OpenAI's request bodies: messages, tools and formats."""

import json
from collections.abc import Callable
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    model_validator,
)

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.request.errors import invalid

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
UInt32 = Annotated[int, Field(ge=0, lt=2**32)]

MODES = {name.removeprefix("MODE_").lower(): mode for name, mode in api.ToolChoice.Mode.items()}
HANDLE_SCHEME = "triptych:"
NO_STORED_FILES = "this server stores no files; send the file's data"
# Options that Triptych lacks, each with the values that ask for nothing. Clients often send those.
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "background": (False,),
    "truncation": ("disabled",),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "return_token_strs": (False,),
    "service_tier": ("auto", "default", "standard_only"),
    "function_call": ("none", "auto"),  # Functions themselves are refused.
    "include_obfuscation": (False,),
}
# An empty list or object asks for nothing either, unless it turns a feature on with its defaults.
EMPTY_VALUES: tuple[Any, ...] = ([], {})
ON_WHEN_EMPTY = ("audio", "web_search_options")


class StrictModel(BaseModel):
    """A JSON object in which null means unset, and an unsupported field is refused by name."""

    # Frozen, so that Pydantic need not copy a default for every request.
    model_config = ConfigDict(extra="forbid", frozen=True)
    # Fields that are accepted and dropped, since they never change an answer.
    ignored_fields: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {k: v for k, v in data.items() if v is not None and k not in cls.ignored_fields}
        return {k: v for k, v in given.items() if not cls._asks_for_nothing(k, v)}

    @classmethod
    def _asks_for_nothing(cls, name: str, value: Any) -> bool:
        if value not in EMPTY_VALUES or name in ON_WHEN_EMPTY:
            return value in NO_OP_VALUES.get(name, ())
        return not any(
            name == (field.alias or own_name) and field.annotation is not NoneType
            for own_name, field in cls.model_fields.items()
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> Any:
        """Adds what `_drop_no_op_fields` accepts: nulls, and fields that are dropped."""
        schema = handler.resolve_ref_schema(handler(core))
        fields, null = schema["properties"], {"type": "null"}
        nothing = {"enum": [*EMPTY_VALUES, None]}
        for name in fields.keys() - schema.get("required", ()):
            unsupported = fields[name].get("type") == "null" and name not in ON_WHEN_EMPTY
            fields[name] = nothing if unsupported else {"anyOf": [fields[name], null]}
        fields |= {name: {"description": "Accepted and unused."} for name in cls.ignored_fields}
        if schema.get("additionalProperties") is False:
            schema["additionalProperties"] = nothing
            no_ops = {
                f"^{name}$": {"enum": [*values, *EMPTY_VALUES, None]}
                for name, values in NO_OP_VALUES.items()
                if name not in fields
            }
            schema["patternProperties"] = no_ops | {f"^{name}$": null for name in ON_WHEN_EMPTY}
        return schema


class OpenModel(StrictModel):
    """An object on which clients keep fields of their own, such as `id` or `cache_control`."""

    model_config = ConfigDict(extra="ignore", frozen=True)


def widened(convert: Callable[[Any], Any], accepted: Any) -> BeforeValidator:
    """For a field that clients may also write in a short form, which `convert` expands."""
    return BeforeValidator(convert, json_schema_input_type=accepted)


def text_as(kind: str) -> Callable[[Any], Any]:
    return lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value


def wrapped_in(key: str) -> Callable[[Any], Any]:
    return lambda value: {key: value} if isinstance(value, str) else value


def picture_part(url: str, low_detail: bool = False) -> api.Part:
    """A part for a picture or a document, from its URL or its handle."""
    if url.startswith(HANDLE_SCHEME):
        return api.Part(handle=url)
    part = api.Part()
    part.image.url = url
    part.image.detail = api.DETAIL_LOW if low_detail else api.DETAIL_HIGH
    return part


def as_data_url(data: str) -> str:
    """Clients send a file's data as a data URL, or as bare base64."""
    return data if data[:64].lstrip().lower().startswith("data:") else f"data:;base64,{data}"


Detail = Literal["auto", "low", "high", "original"]


class MediaUrl(OpenModel):
    url: str


class ImageUrl(MediaUrl):
    detail: Detail = "auto"


class InputAudio(OpenModel):
    """Its `format` is not needed, since the bytes show that."""

    data: str


class File(OpenModel):
    file_data: str = ""
    file_id: str = ""


class Part(OpenModel):
    """One part of a message's content: text, an image, a video, a sound or a PDF."""

    type: Literal["text", "refusal", "image_url", "video_url", "input_audio", "audio_url", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl | None, widened(wrapped_in("url"), ImageUrl | str)] = None
    video_url: Annotated[MediaUrl | None, widened(wrapped_in("url"), MediaUrl | str)] = None
    input_audio: InputAudio | None = None
    audio_url: Annotated[MediaUrl | None, widened(wrapped_in("url"), MediaUrl | str)] = None
    file: File | None = None

    def to_message(self, low_detail: bool = False) -> api.Part:
        match given := getattr(self, self.type):
            case str():
                return api.Part(text=given)
            case File(file_data=""):
                raise invalid("file_id" if given.file_id else "file", NO_STORED_FILES)
            case File():
                return picture_part(as_data_url(given.file_data), low_detail)
            case ImageUrl():
                return picture_part(given.url, low_detail or given.detail == "low")
            case MediaUrl() if given.url.startswith(HANDLE_SCHEME):
                return api.Part(handle=given.url)
            case InputAudio():
                return api.Part(audio=api.Audio(url=as_data_url(given.data)))
            case MediaUrl() if self.type == "audio_url":
                return api.Part(audio=api.Audio(url=given.url))
            case MediaUrl():
                return api.Part(video=api.Video(url=given.url))
        return api.Part()  # Validation refuses an empty part, and names its path.


class FunctionCall(OpenModel):
    name: str
    arguments: str = ""


class ToolCall(OpenModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(OpenModel):
    role: str
    content: Annotated[list[Part], widened(text_as("text"), list[Part] | str)] = []
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    # These would change the conversation, and so may not be dropped as a client's own fields are.
    function_call: None = None
    audio: None = None

    def add_to(self, request: api.GenerateRequest, path: str, low_detail: bool) -> None:
        """Writes the message in place, since each level of nesting would copy its files."""
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise invalid(f"{path}.content", "Field required")
        message = request.messages.add(
            role=self.role,
            tool_calls=[api.ToolCall(id=c.id, **c.function.model_dump()) for c in self.tool_calls],
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning or self.reasoning_content,
        )
        for part in self.content:
            message.content.add().CopyFrom(part.to_message(low_detail))


class Function(StrictModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(OpenModel):
    type: Literal["function"]
    function: Function

    def to_message(self) -> api.Tool:
        schema = json.dumps(self.function.parameters) if self.function.parameters else ""
        return api.Tool(parameters=schema, **self.function.model_dump(exclude={"parameters"}))


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(min_length=1)]


class ToolChoice(StrictModel):
    type: Literal["function", "allowed_tools", "auto", "none", "required"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def to_message(self) -> api.ToolChoice:
        if self.type == "function" and self.function:
            return api.ToolChoice(mode=MODES["required"], names=[self.function.name], single=True)
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            names = [tool.function.name for tool in allowed.tools]
            return api.ToolChoice(mode=MODES[allowed.mode], names=names)
        if self.type in ("function", "allowed_tools"):
            raise invalid(f"tool_choice.{self.type}", "Field required")
        return api.ToolChoice(mode=MODES[self.type])


class NamedSchema(StrictModel):
    """The `json_schema` object of a `response_format`."""

    ignored_fields = ("name", "description", "strict")  # Every schema is enforced strictly.
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def to_message(self) -> api.Constraint:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid("response_format.json_schema", "goes with the type json_schema")
        schema = (self.json_schema or NamedSchema()).schema_  # type: ignore[call-arg]
        return api.Constraint(json_schema="" if self.type == "text" else json.dumps(schema))


class StructuredOutputs(StrictModel):
    """The `structured_outputs` options, as vLLM names them."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: Annotated[str, Field(min_length=1)] | None = None
    grammar: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None

    def to_message(self) -> api.Constraint:
        schema = {"type": "object"} if self.json_object and self.json_ is None else self.json_
        text = json.dumps(schema) if isinstance(schema, dict) else schema
        others = self.model_dump(include={"regex", "grammar", "choice"})
        return api.Constraint(json_schema=text or "", **others)


class Size(StrictModel):
    longest_edge: UInt32 | None = None


class ProcessorOptions(StrictModel):
    """The `mm_processor_kwargs` options, as transformers' processors name them."""

    min_pixels: UInt32 | None = None
    max_pixels: UInt32 | None = None
    size: Size = Size()
    num_frames: UInt32 | None = None
    fps: float | None = None
    do_image_splitting: bool = True
    pages: str = ""
    dpi: UInt32 | None = None

    def to_message(self) -> api.MediaOptions:
        own = self.model_dump(exclude={"size", "do_image_splitting"})
        return api.MediaOptions(longest_edge=self.size.longest_edge, **own)
