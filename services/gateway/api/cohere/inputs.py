"""Queries and documents, and the options that reranking and scoring share."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, ValidationInfo

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import Json, PoolingBody, UInt32
from triptych.services.gateway.api.http.parts import ProcessorOptions
from triptych.services.gateway.api.openai.embeddings import Item
from triptych.services.gateway.request.errors import invalid

# The fields in which clients put a document's media. Of these, only Jina's `image` is read.
MEDIA_FIELD = re.compile(r"(input_)?(image|video|audio)s?(_(urls?|data|bytes|base64|embeds))?")
LONGEST_CUT = 2**32 - 1  # A cut to more tokens than the context has is a cut to the context.


class ScoreInput(Item):
    """A query or a document, which may have fields of the client's own, such as `id`."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    def write_into(self, prompt: api.Prompt) -> None:
        if self.image or self.pdf or self.content:
            super().write_into(prompt)
        else:
            prompt.text = self.text

    @property
    def all_text(self) -> str:
        return "\n".join(filter(None, [self.text, *(part.text for part in self.content)]))


def _read_input(value: Any, field: str) -> Any:
    """Drops the client's own fields, and refuses any that the model should see and would not."""
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise invalid(field, "must be a string or an object")
    for name, given in value.items():
        if given and name != "image" and MEDIA_FIELD.fullmatch(name):
            raise invalid(f"{field}.{name}", "is not supported; send files in image or content")
    read = {"image": value.get("image") or None, "text": value.get("text")}
    if isinstance(value.get("content"), list):
        read["content"] = value["content"] or None
    if read["text"] is None:  # Beside a text, `pdf` is often just the name of its source.
        read["pdf"] = value.get("pdf")
    if all(given is None for given in read.values()):
        raise invalid(f"{field}.text", "is required")
    return read


def _read_one(value: Any, info: ValidationInfo) -> Any:
    return _read_input(value, str(info.field_name))


def _read_many(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, list):
        return [_read_one(value, info)]
    return [_read_input(own, f"{info.field_name}[{index}]") for index, own in enumerate(value)]


_Written = ScoreInput | str
OneInput = Annotated[ScoreInput, BeforeValidator(_read_one, json_schema_input_type=_Written)]
Inputs = Annotated[
    list[ScoreInput], BeforeValidator(_read_many, json_schema_input_type=list[_Written] | _Written)
]


class ScoringBody(PoolingBody):
    max_tokens_per_doc: UInt32 = 0
    instruction: str = ""
    use_activation: bool | None = None
    mm_processor_kwargs: ProcessorOptions | None = None

    def options(self) -> Json:
        """The fields that RerankRequest and ScoreRequest share."""
        cut = self.truncate_prompt_tokens
        processing = self.mm_processor_kwargs
        return self.common() | {
            "truncate_tokens": LONGEST_CUT if cut < 0 else cut,
            "max_tokens_per_doc": self.max_tokens_per_doc,
            "instruction": self.instruction,
            "use_activation": self.use_activation,
            "media_options": processing.to_message() if processing else None,
        }
