"""The parts of OpenAI's request bodies: messages, tools and formats."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import (
    OpenModel,
    StrictModel,
    text_as,
    widened,
    wrapped_in,
)
from triptych.services.gateway.api.http.parts import (
    HANDLE_SCHEME,
    MODES,
    Detail,
    NamedSchema,
    as_data_url,
    picture_part,
    stored_url,
)
from triptych.services.gateway.request.errors import invalid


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
        given = getattr(self, self.type)
        match given:
            case str():
                return api.Part(text=given)
            case File(file_data="", file_id=""):
                raise invalid("file", "needs file_data or a file_id")
            case File(file_data=""):
                return picture_part(stored_url(given.file_id), low_detail)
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

    def add_to(
        self, request: api.GenerateRequest | api.Prompt, path: str, low_detail: bool
    ) -> None:
        """Writes the message in place, since each level of nesting would copy its files."""
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise invalid(f"{path}.content", "is required")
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
        if self.type == "allowed_tools" and self.allowed_tools:
            names = [tool.function.name for tool in self.allowed_tools.tools]
            return api.ToolChoice(mode=MODES[self.allowed_tools.mode], names=names)
        if self.type in ("function", "allowed_tools"):
            raise invalid(f"tool_choice.{self.type}", "is required")
        return api.ToolChoice(mode=MODES[self.type])


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def to_message(self) -> api.Constraint:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid("response_format.json_schema", "goes with the type json_schema")
        schema = self.json_schema or NamedSchema()  # type: ignore[call-arg]
        return api.Constraint() if self.type == "text" else schema.to_message()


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
