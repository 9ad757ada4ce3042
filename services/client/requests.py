"""Builds requests from Python values."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.client.optional import Array, PilImage
from triptych.services.client.options import (
    EmbedOptions,
    EncodeOptions,
    Options,
    RerankOptions,
    ScoreOptions,
    SpeechOptions,
)


@dataclass(frozen=True)
class Handle:
    """A file that has been encoded. It keeps the file, in case the cluster asks for it again."""

    url: str
    info: api.MediaInfo
    embeddings: Sequence[Array]
    file: api.Part


FileSource = os.PathLike[str] | bytes | str
Picture = os.PathLike[str] | bytes | PilImage
Content = str | Picture | api.Part | Handle
Prompt = Content | Sequence[Content] | Sequence[api.Message] | api.GenerateRequest
# What `embed` makes one embedding of: a text, a file, a list of those, or a conversation.
EmbedInput = Content | Sequence[Content] | Sequence[api.Message] | api.Prompt

_URLS = ("http:", "https:", "data:", "file:")
_HANDLE = "triptych:"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def image(source: Picture | str, detail: Literal["auto", "low", "high"] = "auto") -> api.Part:
    """A picture or a PDF, from a path, a file's bytes, a PIL image, a URL or a handle's URL."""
    level = {"auto": api.DETAIL_HIGH, "low": api.DETAIL_LOW, "high": api.DETAIL_HIGH}[detail]
    if isinstance(source, PilImage):
        from PIL.Image import Exif

        file = io.BytesIO()  # The picture is sent losslessly, with its EXIF orientation.
        kind = "PNG" if source.mode in _PNG_MODES else "TIFF"
        orientation = Exif()
        orientation[0x0112] = source.getexif().get(0x0112, 1)
        source.save(file, kind, exif=orientation, compress_level=1)
        source = file.getvalue()
    return _media_part("image", source, detail=level)


def video(source: FileSource) -> api.Part:
    """A video, from a path, a file's bytes, a URL or a handle's URL."""
    return _media_part("video", source)


def audio(source: FileSource) -> api.Part:
    """Sound for a chat, from a path, a file's bytes, a URL or a handle's URL."""
    return _media_part("audio", source)


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(_URLS)


def _media_part(kind: str, source: FileSource, **options: object) -> api.Part:
    if isinstance(source, str) and source.startswith(_HANDLE):
        return api.Part(handle=source)
    file = {"url": source} if is_url(source) else {"data": _read_file(source)}
    fields: dict[str, Any] = {kind: file | options}
    return api.Part(**fields)


def _read_file(source: FileSource) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _to_part(content: Content) -> api.Part:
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
    """One turn of a chat.

    A string is always text. For a picture, pass a `Path`, bytes, a PIL image or `image(...)`.
    """
    parts = map(_to_part, content)
    return api.Message(role=role, content=parts, tool_calls=tool_calls, tool_call_id=tool_call_id)


def _checked(options: Mapping[str, object], kind: type) -> dict[str, Any]:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    return dict(options)


def generate_request(prompt: Prompt, options: Options) -> api.GenerateRequest:
    given = _checked(options, Options)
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
        names = given.keys() & kind.DESCRIPTOR.fields_by_name
        given[field] = {name: given.pop(name) for name in names}
    request = api.GenerateRequest()
    if isinstance(prompt, api.GenerateRequest):
        request.CopyFrom(prompt)
    else:
        items: Sequence[Any] = prompt if isinstance(prompt, list | tuple) else [prompt]
        is_chat = all(isinstance(item, api.Message) for item in items)
        request.messages.extend(items if is_chat else [message("user", *items)])
    request.MergeFrom(api.GenerateRequest(**given))
    return request


def encode_request(
    files: Sequence[Content], embeddings: bool, options: EncodeOptions
) -> api.EncodeRequest:
    parts = [image(file) if isinstance(file, str) else _to_part(file) for file in files]
    given = _checked(options, EncodeOptions)
    return api.EncodeRequest(content=parts, return_embeddings=embeddings, **given)


def transcribe_request(audio: FileSource, options: SpeechOptions) -> api.TranscribeRequest:
    return api.TranscribeRequest(audio=_read_file(audio), **_checked(options, SpeechOptions))


def _to_prompt(given: EmbedInput) -> api.Prompt:
    if isinstance(given, api.Prompt):
        return given
    if isinstance(given, str):
        return api.Prompt(text=given)
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if all(isinstance(item, api.Message) for item in items):
        return api.Prompt(messages=items)
    return api.Prompt(content=map(_to_part, items))


def _to_prompts(inputs: Content | Iterable[EmbedInput]) -> list[api.Prompt]:
    is_one = isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable)
    listed: Any = [inputs] if is_one else inputs
    return list(map(_to_prompt, listed))


def embed_request(
    inputs: Content | Iterable[EmbedInput], truncate: bool, options: EmbedOptions
) -> api.EmbedRequest:
    given = _checked(options, EmbedOptions)
    return api.EmbedRequest(inputs=_to_prompts(inputs), truncate=truncate, **given)


def rerank_request(
    query: EmbedInput, documents: Content | Iterable[EmbedInput], options: RerankOptions
) -> api.RerankRequest:
    given = _checked(options, RerankOptions)
    prompts = _to_prompts(documents)
    if isinstance(query, str) and not any(
        own.content or own.messages or own.token_ids for own in prompts
    ):
        return api.RerankRequest(query=query, documents=[own.text for own in prompts], **given)
    return api.RerankRequest(query_input=_to_prompt(query), document_inputs=prompts, **given)


def score_request(
    queries: Content | Iterable[EmbedInput],
    documents: Content | Iterable[EmbedInput],
    options: ScoreOptions,
) -> api.ScoreRequest:
    given = _checked(options, ScoreOptions)
    return api.ScoreRequest(queries=_to_prompts(queries), documents=_to_prompts(documents), **given)
