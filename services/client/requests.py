"""Builds requests from Python values."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triptych.protos.v1 import inference_pb2 as api


@dataclass(frozen=True)
class Handle:
    """A file that has been encoded. It keeps the file, in case the cluster asks for it again."""

    url: str
    info: api.MediaInfo
    embeddings: Sequence[NDArray[np.float32]]
    file: api.Part


Picture = os.PathLike[str] | bytes | Image.Image
Content = str | Picture | api.Part | Handle
Prompt = Content | Sequence[Content] | Sequence[api.Message] | api.GenerateRequest

_URLS, _HANDLE = ("http:", "https:", "data:", "file:"), "triptych:"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class CommonOptions(TypedDict, total=False):
    """protos/v1/inference.proto describes each."""

    model: str
    priority: int
    cache_salt: str


class EncodeOptions(CommonOptions, total=False):
    media_options: Mapping[str, float]


class SpeechOptions(CommonOptions, total=False):
    language: str
    translate: bool
    timestamps: bool
    prompt: str
    temperature: float
    seed: int


class Options(EncodeOptions, total=False):
    chat_template_kwargs: Mapping[str, object]
    json_schema: Mapping[str, object]
    regex: str
    grammar: str
    choice: Sequence[str]
    tools: Sequence[Mapping[str, Any]]  # Each has a name, and perhaps more of Tool's fields.
    tool_choice: Literal["auto", "none", "required"] | api.ToolChoice
    n: int
    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: bool
    top_logprobs: int


def image(source: Picture | str, detail: Literal["auto", "low", "high"] = "auto") -> api.Part:
    """A picture, from a path, a file's bytes, a PIL image, a URL or a handle's URL."""
    level = {"auto": api.DETAIL_HIGH, "low": api.DETAIL_LOW, "high": api.DETAIL_HIGH}[detail]
    if isinstance(source, str) and source.startswith(_HANDLE):
        return api.Part(handle=source)
    if isinstance(source, str) and source.lower().startswith(_URLS):
        return api.Part(image=api.Image(url=source, detail=level))
    if isinstance(source, Image.Image):
        file = io.BytesIO()  # Without loss, and with the tag that says which way is up.
        kind = "PNG" if source.mode in _PNG_MODES else "TIFF"
        orientation = Image.Exif()
        orientation[0x0112] = source.getexif().get(0x0112, 1)
        source.save(file, kind, exif=orientation, compress_level=1)
        source = file.getvalue()
    return api.Part(image=api.Image(data=read_file(source), detail=level))


def video(source: os.PathLike[str] | bytes | str) -> api.Part:
    """A video, from a path, a file's bytes, a URL or a handle's URL."""
    if isinstance(source, str) and source.startswith(_HANDLE):
        return api.Part(handle=source)
    if isinstance(source, str) and source.lower().startswith(_URLS):
        return api.Part(video=api.Video(url=source))
    return api.Part(video=api.Video(data=read_file(source)))


def read_file(source: os.PathLike[str] | bytes | str) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def to_part(content: Content) -> api.Part:
    if isinstance(content, Handle):
        part = api.Part(handle=content.url)
        part.MergeFrom(content.file)
        return part
    if isinstance(content, str):
        return api.Part(text=content)
    return content if isinstance(content, api.Part) else image(content)


def message(
    role: str, *content: Content, tool_calls: Sequence[api.ToolCall] = (), tool_call_id: str = ""
) -> api.Message:
    """A string is always text. For a picture, pass a `Path`, bytes, a PIL image or `image(...)`."""
    parts = map(to_part, content)
    return api.Message(role=role, content=parts, tool_calls=tool_calls, tool_call_id=tool_call_id)


def checked(options: Mapping[str, object], kind: type) -> dict[str, Any]:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    return dict(options)


def build_request(prompt: Prompt, options: Options) -> api.GenerateRequest:
    given = checked(options, Options)
    if isinstance(stop := given.get("stop"), str):
        given["stop"] = [stop]
    if isinstance(mode := given.get("tool_choice"), str):
        given["tool_choice"] = {"mode": f"MODE_{mode.upper()}"}
    for name in given.keys() & {"chat_template_kwargs", "json_schema"}:
        given[name] = json.dumps(given[name])
    given["tools"] = [
        {key: json.dumps(value) if key == "parameters" else value for key, value in tool.items()}
        for tool in given.get("tools", ())
    ]
    for field, kind in (("sampling", api.Sampling), ("constraint", api.Constraint)):
        given[field] = {
            name: given.pop(name) for name in given.keys() & kind.DESCRIPTOR.fields_by_name
        }
    request = api.GenerateRequest()
    if isinstance(prompt, api.GenerateRequest):
        request.CopyFrom(prompt)
    else:
        items: Sequence[Any] = prompt if isinstance(prompt, list | tuple) else [prompt]
        is_chat = all(isinstance(item, api.Message) for item in items)
        request.messages.extend(items if is_chat else [message("user", *items)])
    request.MergeFrom(api.GenerateRequest(**given))
    return request
