"""OpenAI's route for embeddings, with vLLM's `messages` and Jina's items."""

import base64
import re
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, TypeAdapter, model_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import Json, PoolingBody, StrictModel, UInt32
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.api.http.json_answer import LazyList
from triptych.services.gateway.api.http.parts import ProcessorOptions, as_data_url, picture_part
from triptych.services.gateway.api.openai.messages import Message, Part
from triptych.services.gateway.api.openai.request import OnePrompt, as_prompt_list, prompt_message
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.registry import EMBED

URL_START = re.compile(r"\s*[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)  # Base64 has no colon.


class Item(StrictModel):
    """An input as Jina writes it, or with the `content` of a message. Files go before the text."""

    text: str = ""
    image: str = ""  # A URL, or a file in base64.
    pdf: str = ""
    content: list[Part] = []

    def write_into(self, prompt: api.Prompt) -> None:
        for file in filter(None, (self.image, self.pdf)):
            url = file if URL_START.match(file) else as_data_url(file)
            prompt.content.append(picture_part(url))
        if self.text:
            prompt.content.add(text=self.text)
        prompt.content.extend(part.to_message() for part in self.content)


def _read_item(value: Any) -> Any:
    """Chooses the union's member, so that an error names only what is wrong with that one."""
    return Item.model_validate(value) if isinstance(value, dict) else value


def _as_input_list(value: Any) -> Any:
    return [value] if isinstance(value, dict) else as_prompt_list(value)


_CHAT = TypeAdapter(list[Message])
_CHATS = TypeAdapter(list[list[Message]])


def _read_chats(value: Any) -> list[list[Message]]:
    if isinstance(value, list) and value and isinstance(value[0], list):
        return _CHATS.validate_python(value)
    return [_CHAT.validate_python(value)]


def _is_chat(value: Any) -> bool:
    """Whether a value is a list of messages, or a list of such lists."""
    for _ in range(2):
        value = value[0] if isinstance(value, list) and value else None
        if isinstance(value, dict):
            return "role" in value
    return False


_Input = Annotated[OnePrompt | Item, BeforeValidator(_read_item)]
_Inputs = Annotated[
    list[_Input],
    BeforeValidator(_as_input_list, json_schema_input_type=list[_Input] | _Input),
]
_Chats = Annotated[
    list[list[Message]],
    BeforeValidator(_read_chats, json_schema_input_type=list[Message] | list[list[Message]]),
]


class EmbeddingsBody(PoolingBody):
    input: _Inputs = []
    messages: _Chats = []  # In place of `input`: a conversation, or several.
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: UInt32 = 0
    prompt_name: str | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _move_chats(cls, data: Any) -> Any:
        """vLLM takes conversations in `input` too."""
        if isinstance(data, dict) and _is_chat(data.get("input")) and not data.get("messages"):
            others = {name: value for name, value in data.items() if name != "input"}
            return others | {"messages": data["input"]}
        return data

    def to_request(self) -> api.EmbedRequest:
        if self.input and self.messages:
            raise invalid("messages", "cannot be used with input")
        if not self.input and not self.messages:
            raise invalid("input", "is required")
        options = self.mm_processor_kwargs
        request = api.EmbedRequest(
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            truncate=self.truncate_prompt_tokens < 0,
            truncate_tokens=max(0, self.truncate_prompt_tokens),
            media_options=options.to_message() if options else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            **self.common(),
        )
        for given in self.input:
            if isinstance(given, Item):
                given.write_into(request.inputs.add())
            else:
                request.inputs.append(prompt_message(given))
        low_detail = bool(options and not options.do_image_splitting)
        for number, chat in enumerate(self.messages):
            path = "messages" if len(self.messages) == 1 else f"messages[{number}]"
            prompt = request.inputs.add()
            for index, message in enumerate(chat):
                message.add_to(prompt, f"{path}[{index}]", low_detail)
        return request


class Embeddings(Exchange):
    task = EMBED

    def __init__(self, body: EmbeddingsBody) -> None:
        super().__init__(body)
        self._as_base64 = body.encoding_format == "base64"

    def whole(self, response: api.EmbedResponse) -> Json:
        data = map(self._write_embedding, response.embeddings)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
        return {"object": "list", "data": LazyList(data), "model": self.model, "usage": usage}

    def _write_embedding(self, embedding: api.Embedding) -> Json:
        written: Json = {"object": "embedding", "index": embedding.index}
        values = np.array(embedding.values, "<f4")
        if embedding.page:
            written["page"] = embedding.page
        if embedding.vectors:
            written["vectors"] = embedding.vectors
            values = values.reshape(embedding.vectors, -1)
        if self._as_base64:
            return written | {"embedding": base64.b64encode(values.tobytes()).decode()}
        return written | {"embedding": values.tolist()}
