"""Reads the bodies of OpenAI's completion calls."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai import messages as parts
from triptych.services.gateway.api.openai.messages import Int32, StrictModel, UInt32
from triptych.services.gateway.request.errors import invalid

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class CommonBody(StrictModel):
    """The fields that the bodies of all inference routes have."""

    ignored_fields = ("user", "metadata", "safety_identifier", "prompt_cache_key")
    model: str = ""
    priority: Int32 = 0
    cache_salt: str = ""

    def common(self) -> dict[str, Any]:
        return {"model": self.model, "priority": self.priority, "cache_salt": self.cache_salt}


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CompletionBody(CommonBody):
    """The fields that chat and text completions share."""

    n: Int32 | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Int32 | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    seed: Int64 | None = None
    stop: list[str] = []
    ignore_eos: bool | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[UInt32, float] = {}
    min_tokens: Int32 | None = None
    stop_token_ids: list[UInt32] = []
    response_format: parts.ResponseFormat = parts.ResponseFormat(type="text")
    structured_outputs: parts.StructuredOutputs | None = None

    @model_validator(mode="before")
    @classmethod
    def _guided(cls, data: Any) -> Any:
        """Accepts vLLM's earlier names for `structured_outputs`, such as guided_json."""
        names = [f"guided_{name}" for name in ("json", "regex", "grammar", "choice")]
        if not isinstance(data, dict) or data.get("structured_outputs") or not data.keys() & names:
            return data
        guided = {name.removeprefix("guided_"): data.get(name) for name in names}
        return {k: v for k, v in data.items() if k not in names} | {"structured_outputs": guided}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def to_request(self) -> api.GenerateRequest:
        constraint = self.response_format.to_message()
        if self.structured_outputs and (other := self.structured_outputs.to_message()).ByteSize():
            if constraint.json_schema:
                raise invalid("structured_outputs", "cannot be used with response_format")
            constraint = other
        sampling = api.Sampling(**{name: getattr(self, name) for name in SAMPLING_FIELDS})
        return api.GenerateRequest(sampling=sampling, constraint=constraint, **self.common())


SAMPLING_FIELDS = api.Sampling.DESCRIPTOR.fields_by_name.keys() & CompletionBody.model_fields.keys()


class ChatFields(StrictModel):
    """The fields from which a chat's prompt is rendered."""

    messages: list[parts.Message] = []
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: parts.ProcessorOptions = parts.ProcessorOptions()
    tools: list[parts.Tool] = []
    tool_choice: parts.ToolChoice = parts.ToolChoice(type="auto")
    parallel_tool_calls: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _bare_mode(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    def write_into(self, request: api.GenerateRequest) -> None:
        low_detail = not self.mm_processor_kwargs.do_image_splitting
        for index, message in enumerate(self.messages):
            request.messages.append(message.to_message(f"messages[{index}]", low_detail))
        if self.chat_template_kwargs:
            request.chat_template_kwargs = json.dumps(self.chat_template_kwargs)
        request.media_options.CopyFrom(self.mm_processor_kwargs.to_message())
        request.tools.extend(map(parts.Tool.to_message, self.tools))
        request.tool_choice.CopyFrom(self.tool_choice.to_message())
        request.tool_choice.single |= not self.parallel_tool_calls


class ChatBody(CompletionBody, ChatFields):
    """The body of /v1/chat/completions."""

    messages: list[parts.Message]
    max_completion_tokens: Annotated[Int32, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None

    def to_request(self) -> api.GenerateRequest:
        self.write_into(request := super().to_request())
        own: dict[str, Any] = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        request.sampling.MergeFrom(api.Sampling(max_tokens=self.max_completion_tokens, **own))
        return request


class TextBody(CompletionBody):
    """The body of /v1/completions."""

    prompt: str | list[UInt32]
    max_tokens: Int32 | None = 16
    logprobs: Int32 | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], str | list):
            if len(value) > 1:
                raise ValueError("send each prompt in a request of its own")
            return value[0]
        return value

    def to_request(self) -> api.GenerateRequest:
        request = super().to_request()
        request.prompt.CopyFrom(prompt_message(self.prompt))
        if self.logprobs is not None:
            request.sampling.logprobs, request.sampling.top_logprobs = True, self.logprobs
        return request


class TokenizeBody(CommonBody, ChatFields):
    prompt: str | None = None

    def to_request(self) -> api.GenerateRequest:
        self.write_into(request := api.GenerateRequest(**self.common()))
        if self.prompt is not None:
            request.prompt.CopyFrom(api.Prompt(text=self.prompt))
        return request


class EncodeBody(CommonBody):
    content: list[parts.Part]
    mm_processor_kwargs: parts.ProcessorOptions = parts.ProcessorOptions()
    return_embeddings: bool = False

    def to_request(self) -> api.EncodeRequest:
        options = self.mm_processor_kwargs
        content = [part.to_message(not options.do_image_splitting) for part in self.content]
        fields = self.common() | self.model_dump(include={"return_embeddings"})
        return api.EncodeRequest(content=content, media_options=options.to_message(), **fields)


class AdapterBody(StrictModel):
    """The body of /v1/load_lora_adapter and /v1/unload_lora_adapter."""

    lora_name: str
    lora_path: str = ""


def prompt_message(prompt: str | list[int]) -> api.Prompt:
    return api.Prompt(text=prompt) if isinstance(prompt, str) else api.Prompt(token_ids=prompt)


B = TypeVar("B", bound=StrictModel)


def read_body(kind: type[B], body: bytes | bytearray) -> B:
    try:
        return kind.model_validate_json(body)
    except ValidationError as errors:
        error = errors.errors(include_input=False)[0]
        path = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.80}" for x in error["loc"])
        cause = "is not supported" if error["type"] == "extra_forbidden" else error["msg"]
        raise invalid(path.removeprefix("."), cause) from None
