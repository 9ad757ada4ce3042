"""Reads the bodies of OpenAI's completion calls."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import (
    CommonBody,
    Int32,
    StrictModel,
    UInt32,
    text_as,
    widened,
    wrapped_in,
)
from triptych.services.gateway.api.http.parts import ProcessorOptions
from triptych.services.gateway.api.http.proto_fields import with_fields_of
from triptych.services.gateway.api.openai import messages as parts
from triptych.services.gateway.request.errors import invalid


def as_prompt_list(value: Any) -> Any:
    """Puts a lone text, or a lone list of token ids, in a list."""
    if not isinstance(value, str | list):
        raise ValueError("a string or a list")
    is_tokens = isinstance(value, list) and (not value or isinstance(value[0], int))
    return [value] if is_tokens or isinstance(value, str) else value


OnePrompt = str | list[UInt32]
Prompts = Annotated[
    list[OnePrompt],
    BeforeValidator(as_prompt_list, json_schema_input_type=list[OnePrompt] | OnePrompt),
]


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class PredictedText(StrictModel):
    type: Literal["text"]
    text: str


class Prediction(StrictModel):
    type: Literal["content"]
    content: Annotated[list[PredictedText], widened(text_as("text"), list[PredictedText] | str)]


class VllmExtraArgs(StrictModel):
    """The options in `vllm_xargs` that MinerU's and DeepSeek-OCR's logits processors read."""

    ignored_fields = ("debug",)  # It turns on MinerU's own logging.
    no_repeat_ngram_size: Int32 | None = None
    ngram_size: Int32 | None = None
    window_size: Int32 | None = None
    whitelist_token_ids: list[UInt32] | None = None


# Each route spells logprobs in its own way.
@with_fields_of(api.Sampling.DESCRIPTOR, but=("logprobs", "top_logprobs"))
class CompletionBody(CommonBody):
    """The fields that chat and text completions share."""

    # The answer's text is always its tokens' own bytes, with no spaces added.
    ignored_fields = (*CommonBody.ignored_fields, "spaces_between_special_tokens")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These two sampling options take other values over HTTP than their protobuf types do.
    stop: Annotated[list[str], widened(lambda text: [text], list[str] | str)] = []
    allowed_token_ids: Annotated[list[UInt32], Field(min_length=1)] | None = None
    vllm_xargs: VllmExtraArgs = VllmExtraArgs()  # These override their namesakes at the top level.
    return_token_ids: bool = False
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int32 = 0
    request_id: str = ""
    prediction: Prediction = Prediction(type="content", content=[])
    response_format: parts.ResponseFormat = parts.ResponseFormat(type="text")
    structured_outputs: parts.StructuredOutputs | None = None
    # These four are vLLM's earlier names for `structured_outputs`.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: Annotated[str, Field(min_length=1)] | None = None
    guided_grammar: Annotated[str, Field(min_length=1)] | None = None
    guided_choice: Annotated[list[str], Field(min_length=1)] | None = None

    def _structured_outputs(self) -> parts.StructuredOutputs | None:
        names = [name for name in self.model_fields_set if name.startswith("guided_")]
        if names and self.structured_outputs:
            raise invalid(names[0], "cannot be used with structured_outputs")
        guided = {name.removeprefix("guided_"): getattr(self, name) for name in names}
        return parts.StructuredOutputs(**guided) if guided else self.structured_outputs

    def to_request(self) -> api.GenerateRequest:
        constraint = self.response_format.to_message()
        structured = self._structured_outputs()
        if structured and structured.to_message().ByteSize():
            if constraint.json_schema:
                raise invalid("structured_outputs", "cannot be used with response_format")
            constraint = structured.to_message()
        sampling = self.model_dump(include=SAMPLING_FIELDS)
        sampling |= self.vllm_xargs.model_dump(exclude_none=True)
        return api.GenerateRequest(
            sampling=api.Sampling(**sampling),
            constraint=constraint,
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            request_id=self.request_id,
            return_prompt=self.return_token_ids,
            prediction="".join(part.text for part in self.prediction.content),
            **self.common(),
        )


SAMPLING_FIELDS = api.Sampling.DESCRIPTOR.fields_by_name.keys() & CompletionBody.model_fields.keys()


class ChatFields(StrictModel):
    """The fields from which a chat's prompt is rendered."""

    messages: list[parts.Message] = []
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    tools: list[parts.Tool] = []
    tool_choice: Annotated[
        parts.ToolChoice, widened(wrapped_in("type"), parts.ToolChoice | str)
    ] = parts.ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str = ""

    def write_into(self, request: api.GenerateRequest) -> None:
        low_detail = not self.mm_processor_kwargs.do_image_splitting
        for index, message in enumerate(self.messages):
            message.add_to(request, f"messages[{index}]", low_detail)
        variables = self.chat_template_kwargs
        request.MergeFrom(
            api.GenerateRequest(
                chat_template_kwargs=json.dumps(variables) if variables else "",
                media_options=self.mm_processor_kwargs.to_message(),
                tools=[tool.to_message() for tool in self.tools],
                tool_choice=self.tool_choice.to_message(),
                continue_final_message=self.continue_final_message,
                reasoning_effort=self.reasoning_effort,
                add_generation_prompt=self.add_generation_prompt,
            )
        )
        request.tool_choice.single |= not self.parallel_tool_calls


class ChatBody(CompletionBody, ChatFields):
    """The body of /v1/chat/completions."""

    messages: list[parts.Message]
    max_completion_tokens: Annotated[Int32, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None

    def to_request(self) -> api.GenerateRequest:
        request = super().to_request()
        self.write_into(request)
        request.sampling.MergeFrom(
            api.Sampling(
                max_tokens=self.max_completion_tokens,
                logprobs=self.logprobs,
                top_logprobs=self.top_logprobs,
            )
        )
        return request


class TextBody(CompletionBody):
    """The body of /v1/completions."""

    prompt: Prompts
    max_tokens: Int32 | None = 16
    logprobs: Int32 | None = None
    echo: bool = False
    parse_special_tokens: bool | None = None

    def to_request(self) -> api.GenerateRequest:
        request = super().to_request()
        scores_prompt = self.echo and not request.sampling.HasField("prompt_logprobs")
        request.MergeFrom(
            api.GenerateRequest(
                prompts=map(prompt_message, self.prompt),
                return_prompt=self.echo,
                parse_special_tokens=self.parse_special_tokens,
                sampling=api.Sampling(
                    logprobs=None if self.logprobs is None else True,
                    top_logprobs=self.logprobs,
                    prompt_logprobs=self.logprobs if scores_prompt else None,
                ),
            )
        )
        return request


class TokenizeBody(CommonBody, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    parse_special_tokens: bool | None = None

    def to_request(self) -> api.GenerateRequest:
        request = api.GenerateRequest(
            prompt=None if self.prompt is None else api.Prompt(text=self.prompt),
            add_special_tokens=self.add_special_tokens,
            parse_special_tokens=self.parse_special_tokens,
            **self.common(),
        )
        self.write_into(request)
        return request


class DetokenizeBody(CommonBody):
    tokens: list[UInt32]

    def to_request(self) -> api.GenerateRequest:
        return api.GenerateRequest(prompt=api.Prompt(token_ids=self.tokens), **self.common())


class EncodeBody(CommonBody):
    content: list[parts.Part]
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    return_embeddings: bool = False

    def to_request(self) -> api.EncodeRequest:
        options = self.mm_processor_kwargs
        return api.EncodeRequest(
            content=[part.to_message(not options.do_image_splitting) for part in self.content],
            media_options=options.to_message(),
            return_embeddings=self.return_embeddings,
            **self.common(),
        )


class AdapterBody(StrictModel):
    """The body of /v1/load_lora_adapter and /v1/unload_lora_adapter."""

    lora_name: str
    lora_path: str = ""
    model: str = ""  # The one that it adapts, among several.


def prompt_message(prompt: str | list[int]) -> api.Prompt:
    return api.Prompt(text=prompt) if isinstance(prompt, str) else api.Prompt(token_ids=prompt)
