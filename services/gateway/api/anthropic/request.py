"""Reads the bodies of /v1/messages and of its count_tokens."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai import messages as parts
from triptych.services.gateway.api.openai.messages import (
    Int32,
    OpenModel,
    StrictModel,
    text_as,
    widened,
)
from triptych.services.gateway.api.openai.request import CommonBody
from triptych.services.gateway.request.errors import invalid

MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class Source(OpenModel):
    """Where an image or a document is."""

    type: Literal["base64", "url", "text", "file"]
    data: str = ""
    url: str = ""


class Content(OpenModel):
    """Text, an image or a document: what a tool's result may hold too."""

    type: Literal["text", "image", "document"]
    text: str = ""
    source: Source | None = None

    def to_message(self, path: str) -> api.Part:
        if self.type == "text":
            return api.Part(text=self.text)
        if not self.source or self.source.type == "file":
            raise invalid(f"{path}.source", parts.NO_STORED_FILES)
        if self.source.type == "text":
            return api.Part(text=self.source.data)
        return parts.picture_part(self.source.url or parts.as_data_url(self.source.data))


Contents = Annotated[list[Content], widened(text_as("text"), list[Content] | str)]


class Block(Content):
    type: Literal[
        "text", "image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking"
    ]  # type: ignore[assignment]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Contents = []
    is_error: bool = False


class Message(OpenModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], widened(text_as("text"), list[Block] | str)]

    def to_messages(self, path: str) -> list[api.Message]:
        """Tools' results come as blocks of a user's message, and become messages before it."""
        results, own = [], api.Message(role=self.role)
        for index, block in enumerate(self.content):
            place = f"{path}.content[{index}]"
            if block.type == "tool_result":
                content = [api.Part(text="Error:")] * block.is_error
                content += (part.to_message(place) for part in block.content)
                results.append(
                    api.Message(role="tool", tool_call_id=block.tool_use_id, content=content)
                )
            elif block.type == "tool_use":
                own.tool_calls.add(id=block.id, name=block.name, arguments=json.dumps(block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                own.reasoning += block.thinking
            else:
                own.content.append(block.to_message(place))
        return results if results and not own.content else [*results, own]


class Tool(OpenModel):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(StrictModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_message(self) -> api.ToolChoice:
        named = self.type == "tool"
        single = named or self.disable_parallel_tool_use
        return api.ToolChoice(
            mode=parts.MODES[MODES[self.type]], names=[self.name] * named, single=single
        )


class Thinking(StrictModel):
    ignored_fields = ("budget_tokens", "display")  # Only max_tokens bounds the reasoning.
    type: Literal["enabled", "disabled", "adaptive"]


class JsonFormat(parts.NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(StrictModel):
    effort: str = ""
    format: JsonFormat | None = None


class CountBody(CommonBody):
    """The body of /v1/messages/count_tokens, which has all that makes a prompt."""

    ignored_fields = (*CommonBody.ignored_fields, "cache_control")
    messages: Annotated[list[Message], Field(min_length=1)]
    system: Contents = []
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    mm_processor_kwargs: parts.ProcessorOptions = parts.ProcessorOptions()

    def to_request(self) -> api.GenerateRequest:
        request = api.GenerateRequest(
            tool_choice=self.tool_choice.to_message(),
            media_options=self.mm_processor_kwargs.to_message(),
            reasoning_effort=self.output_config.effort,
            **self.common(),
        )
        if self.thinking:
            off = self.thinking.type == "disabled"
            request.reasoning_effort = "none" if off else request.reasoning_effort or "medium"
        if self.output_config.format:
            request.constraint.json_schema = json.dumps(self.output_config.format.schema_)
        for tool in self.tools:
            own = tool.model_dump(include={"name", "description", "strict"})
            request.tools.add(parameters=json.dumps(tool.input_schema), **own)
        if system := [
            part.to_message("system") for part in self.system if part != Content(type="text")
        ]:
            request.messages.add(role="system", content=system)
        for index, message in enumerate(self.messages):
            request.messages.extend(message.to_messages(f"messages[{index}]"))
        # A last message of the assistant's is the start of the answer.
        last = request.messages[-1]
        request.continue_final_message = last.role == "assistant" and not last.tool_calls
        return request


class MessagesBody(CountBody):
    """The body of /v1/messages."""

    max_tokens: Int32
    stream: bool = False
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None

    def to_request(self) -> api.GenerateRequest:
        request = super().to_request()
        own = self.model_dump(include={"max_tokens", "temperature", "top_k", "top_p"})
        request.sampling.CopyFrom(api.Sampling(stop=self.stop_sequences, **own))
        return request
