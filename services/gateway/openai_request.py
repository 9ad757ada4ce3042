"""Reads the bodies of OpenAI's completion calls."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.errors import invalid

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
TokenId = Annotated[int, Field(ge=0, lt=2**32)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]

# Options that Triptych lacks, each with the values that ask for nothing. Clients often send those.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "modalities": (["text"],),
    "store": (False,),
    "annotations": ([],),
    "include_obfuscation": (False,),
}
# Labels for the caller's own use, which never change an answer.
LABELS = {"user", "name", "metadata", "safety_identifier", "prompt_cache_key"}


class Strict(BaseModel):
    """Null means unset, and an option that we cannot honour is refused by name."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if value is not None and key not in LABELS and value not in NEUTRAL.get(key, ())
        }


class ImageUrl(Strict):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class Part(Strict):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    def to_message(self) -> api.Part:
        if self.type == "text" and self.text is not None:
            return api.Part(text=self.text)
        if self.type == "text" or self.image_url is None:
            return api.Part()  # Validation refuses it, with its place.
        detail = api.DETAIL_LOW if self.image_url.detail == "low" else api.DETAIL_HIGH
        return api.Part(image=api.Image(url=self.image_url.url, detail=detail))


class Message(Strict):
    role: str
    content: list[Part]

    @field_validator("content", mode="before")
    @classmethod
    def _bare_text(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


class StreamOptions(Strict):
    include_usage: bool = False


class Body(Strict):
    """What chat and text completions share."""

    model: str = ""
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
    logit_bias: dict[TokenId, float] = {}
    min_tokens: Int32 | None = None
    stop_token_ids: list[TokenId] = []
    priority: Int32 = 0
    cache_salt: str = ""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def to_request(self) -> api.GenerateRequest:
        names = api.Sampling.DESCRIPTOR.fields_by_name.keys() & Body.model_fields.keys()
        return api.GenerateRequest(
            model=self.model,
            sampling=api.Sampling(**self.model_dump(include=names)),
            priority=self.priority,
            cache_salt=self.cache_salt,
        )


class ChatBody(Body):
    messages: list[Message]
    max_completion_tokens: Annotated[Int32, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def to_request(self) -> api.GenerateRequest:
        request = super().to_request()
        for message in self.messages:
            request.messages.add(role=message.role, content=map(Part.to_message, message.content))
        own: dict[str, Any] = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        request.sampling.MergeFrom(api.Sampling(max_tokens=self.max_completion_tokens, **own))
        if self.chat_template_kwargs:
            request.chat_template_kwargs = json.dumps(self.chat_template_kwargs)
        return request


class TextBody(Body):
    prompt: str | list[TokenId]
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
        request, prompt = super().to_request(), self.prompt
        is_text = isinstance(prompt, str)
        request.prompt.CopyFrom(api.Prompt(**{"text" if is_text else "token_ids": prompt}))  # type: ignore[arg-type]
        if self.logprobs is not None:
            request.sampling.logprobs, request.sampling.top_logprobs = True, self.logprobs
        return request


class TokenizeBody(Strict):
    model: str = ""
    prompt: str | None = None
    messages: list[Message] = []
    chat_template_kwargs: dict[str, Any] = {}

    def to_request(self) -> api.GenerateRequest:
        chat = ChatBody(
            model=self.model, messages=self.messages, chat_template_kwargs=self.chat_template_kwargs
        )
        request = chat.to_request()
        if self.prompt is not None:
            request.prompt.CopyFrom(api.Prompt(text=self.prompt))
        return request


B = TypeVar("B", bound=Strict)


def read_body(kind: type[B], body: bytes | bytearray) -> B:
    try:
        return kind.model_validate_json(body)
    except ValidationError as errors:
        error = errors.errors(include_input=False)[0]
        path = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.80}" for x in error["loc"])
        cause = "is not supported" if error["type"] == "extra_forbidden" else error["msg"]
        raise invalid(path.removeprefix("."), cause) from None
