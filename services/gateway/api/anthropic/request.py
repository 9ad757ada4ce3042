"""Reads the bodies of /v1/messages and of its count_tokens."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.anthropic.content import Contents, Message
from triptych.services.gateway.api.http import parts
from triptych.services.gateway.api.http.bodies import Int32, OpenModel, StrictModel, TolerantBody
from triptych.services.gateway.api.http.repetition import RepetitionDetection
from triptych.services.gateway.api.openai.chat_options import GENERATION_OPTIONS
from triptych.services.gateway.request.errors import invalid

MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# Claude Code's note to Anthropic's billing. It changes with each call, and so in a prompt it would
# keep all that follows out of the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
# How the types of tools that run on Anthropic's servers begin. Each ends in a date.
HOSTED_TYPES = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")


class Tool(OpenModel):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = []
    strict: bool = False

    def to_message(self, path: str) -> api.Tool:
        if self.type != "custom":
            raise invalid(f"{path}.type", f"{self.type[:40]!r} is not supported")
        if self.input_schema is None:
            raise invalid(f"{path}.input_schema", "is required")
        lines = [self.description]
        for example in self.input_examples:
            lines.append(f"Example input: {json.dumps(example, ensure_ascii=False)}")
        return api.Tool(
            name=self.name,
            description="\n".join(filter(None, lines)),
            parameters=json.dumps(self.input_schema),
            strict=self.strict,
        )


class ToolChoice(StrictModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_message(self) -> api.ToolChoice:
        named = self.type == "tool"
        return api.ToolChoice(
            mode=parts.MODES[MODES[self.type]],
            names=[self.name] if named else [],
            single=named or self.disable_parallel_tool_use,
        )


class Thinking(StrictModel):
    ignored_fields = ("budget_tokens", "display", "block_binding")  # Only max_tokens bounds it.
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]


class JsonFormat(parts.NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(StrictModel):
    effort: str = ""
    format: JsonFormat | None = None


class ContextEdit(OpenModel):
    type: str


class ContextManagement(OpenModel):
    """Edits that clear old blocks only save tokens, so the model is shown the whole history."""

    edits: list[ContextEdit] = []


class CountBody(TolerantBody):
    """The body of /v1/messages/count_tokens, which has all that makes a prompt."""

    ignored_fields = (*TolerantBody.ignored_fields, "cache_control")
    refused_fields = GENERATION_OPTIONS | {
        "compaction": (),
        "container": (),
        "mcp_servers": (),
        "output_format": (),
        "thread": ({"type": "create"},),
    }
    messages: Annotated[list[Message], Field(min_length=1)]
    system: Contents = []
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    mm_processor_kwargs: parts.ProcessorOptions = parts.ProcessorOptions()

    def to_request(self) -> api.GenerateRequest:
        if any(edit.type.startswith("compact") for edit in self.context_management.edits):
            raise invalid("context_management", "compaction is not supported")
        messages = self._messages()
        # A last message of the assistant's is the start of the answer.
        last = messages[-1] if messages else api.Message()
        return api.GenerateRequest(
            messages=messages,
            continue_final_message=last.role == "assistant" and not last.tool_calls,
            tools=self._tools(),
            tool_choice=self.tool_choice.to_message(),
            constraint=self.output_config.format.to_message()
            if self.output_config.format
            else None,
            media_options=self.mm_processor_kwargs.to_message(),
            reasoning_effort=self._effort(),
            **self.common(),
        )

    def _effort(self) -> str:
        """The last message that sets an effort overrides the body's."""
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        efforts = (message.output_config.effort for message in reversed(self.messages))
        effort = next(filter(None, efforts), self.output_config.effort)
        return effort or ("medium" if self.thinking else "")

    def _messages(self) -> list[api.Message]:
        system = []
        for index, block in enumerate(self.system):
            if block.type != "text":
                system += block.to_parts(f"system[{index}]")
            elif text := BILLING_LINE.sub("", block.text):
                system.append(api.Part(text=text))
        messages = [api.Message(role="system", content=system)] if system else []
        user_turns = [i for i, message in enumerate(self.messages) if message.role == "user"]
        last_user_turn = max(user_turns, default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= last_user_turn:
                messages += message.to_messages(f"messages[{index}]")
        return messages

    def _tools(self) -> list[api.Tool]:
        """Hosted tools are left out if there are others. A request with only those, such as
        Claude Code's web search, wants their results, and the model would make some up."""
        has_own = any(tool.type == "custom" for tool in self.tools)
        tools = [
            tool.to_message(f"tools[{index}]")
            for index, tool in enumerate(self.tools)
            if not (has_own and tool.type.startswith(HOSTED_TYPES))
        ]
        blocks = (block for message in self.messages for block in message.content)
        is_offered = {b.tool.name: b.type == "tool_addition" for b in blocks if b.tool}
        return [tool for tool in tools if is_offered.get(tool.name, True)]


class MessagesBody(CountBody):
    """The body of /v1/messages."""

    max_tokens: Int32
    stream: bool = False
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    repetition_detection: RepetitionDetection = RepetitionDetection()

    def to_request(self) -> api.GenerateRequest:
        request = super().to_request()
        own = self.model_dump(include={"max_tokens", "temperature", "top_k", "top_p"})
        request.sampling.CopyFrom(api.Sampling(stop=self.stop_sequences, **own))
        request.sampling.repetition_detection.MergeFrom(self.repetition_detection.to_message())
        request.fit_max_tokens = True
        return request
