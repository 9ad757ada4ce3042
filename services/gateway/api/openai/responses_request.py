"""Reads the body of /v1/responses. Nothing is stored, so every call brings its whole history."""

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
from triptych.services.gateway.api.openai.request import CommonBody, Int64
from triptych.services.gateway.request.errors import invalid

NO_STATE = "needs stored state, which this server does not keep; send the whole history as input"


class Content(OpenModel):
    type: Literal[
        "input_text",
        "output_text",
        "reasoning_text",
        "summary_text",
        "refusal",
        "input_image",
        "input_file",
    ]
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    detail: parts.Detail = "auto"
    file_data: str = ""
    file_url: str = ""
    file_id: str = ""

    def to_message(self) -> api.Part:
        if self.type not in ("input_image", "input_file"):
            return api.Part(text=self.text or self.refusal)
        url = (
            parts.as_data_url(self.file_data) if self.file_data else self.image_url or self.file_url
        )
        if not url:
            raise invalid("file_id" if self.file_id else self.type, parts.NO_STORED_FILES)
        return parts.picture_part(url, self.detail == "low")


Contents = Annotated[list[Content], widened(text_as("input_text"), list[Content] | str)]


class Item(OpenModel):
    """A message, a tool call, its result, or reasoning, from the conversation so far."""

    type: Literal[
        "message", "function_call", "function_call_output", "reasoning", "item_reference"
    ] = "message"
    role: str = ""
    content: Contents = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Contents = []


class FunctionTool(OpenModel):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class ToolChoice(StrictModel):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = []

    def to_message(self) -> api.ToolChoice:
        if self.type == "function":
            return api.ToolChoice(mode=parts.MODES["required"], names=[self.name], single=True)
        mode = parts.MODES[self.mode if self.type == "allowed_tools" else self.type]
        return api.ToolChoice(mode=mode, names=[tool.name for tool in self.tools])


class TextFormat(parts.NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(StrictModel):
    ignored_fields = ("verbosity",)
    format: TextFormat | None = None


class Reasoning(StrictModel):
    ignored_fields = ("summary", "generate_summary")  # The reasoning itself is returned.
    effort: str = ""


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(CommonBody):
    """The body of /v1/responses."""

    ignored_fields = (*CommonBody.ignored_fields, "stream_options")
    input: Annotated[list[Item], widened(_as_items, list[Item] | str), Field(min_length=1)]
    instructions: str = ""
    stream: bool = False
    max_output_tokens: Annotated[Int32, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: Int64 | None = None
    tools: list[FunctionTool] = []
    tool_choice: Annotated[ToolChoice, widened(parts.wrapped_in("type"), ToolChoice | str)] = (
        ToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    # Reasoning comes back as plain text, which serves the same end.
    include: list[Literal["reasoning.encrypted_content"]] = []
    mm_processor_kwargs: parts.ProcessorOptions = parts.ProcessorOptions()
    previous_response_id: str = ""
    conversation: Any = None
    prompt: Any = None

    def to_request(self) -> api.GenerateRequest:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                raise invalid(name, NO_STATE)
        request = api.GenerateRequest(
            sampling=api.Sampling(
                max_tokens=self.max_output_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                seed=self.seed,
            ),
            tool_choice=self.tool_choice.to_message(),
            reasoning_effort=self.reasoning.effort,
            media_options=self.mm_processor_kwargs.to_message(),
            **self.common(),
        )
        request.tool_choice.single |= not self.parallel_tool_calls
        for tool in self.tools:
            schema = json.dumps(tool.parameters) if tool.parameters else ""
            request.tools.add(parameters=schema, **tool.model_dump(exclude={"type", "parameters"}))
        if self.text.format and self.text.format.type != "text":
            request.constraint.json_schema = json.dumps(self.text.format.schema_)
        if self.instructions:
            request.messages.add(role="system", content=[api.Part(text=self.instructions)])
        for index, item in enumerate(self.input):
            _add_item(request, f"input[{index}]", item)
        return request

    def settings(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        names = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "tools",
            "parallel_tool_calls",
        }
        choice = self.tool_choice.model_dump(exclude_unset=True)
        named = self.tool_choice.type in ("function", "allowed_tools")
        return self.model_dump(include=names) | {
            "tool_choice": choice if named else self.tool_choice.type
        }


def _add_item(request: api.GenerateRequest, path: str, item: Item) -> None:
    """Joins an assistant's reasoning, text and calls, which come as items, into one message."""
    messages, content = request.messages, [part.to_message() for part in item.content]
    if item.type == "item_reference" or (item.type == "message" and not item.role):
        raise invalid(path, f"an item_reference {NO_STATE}")
    if item.type == "function_call_output":
        output = [part.to_message() for part in item.output]
        messages.add(role="tool", tool_call_id=item.call_id, content=output)
    elif item.type == "message" and item.role != "assistant":
        messages.add(role=item.role, content=content)
    else:
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if not last or (item.type != "function_call" and (last.content or last.tool_calls)):
            last = messages.add(role="assistant")
        if item.type == "function_call":
            last.tool_calls.add(id=item.call_id, name=item.name, arguments=item.arguments)
        elif item.type == "reasoning":
            last.reasoning += "".join(part.text for part in content)
        else:
            last.content.extend(content)
