"""Builds requests from Python values."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from PIL import Image

from triptych.protos.v1 import inference_pb2 as api

Picture = os.PathLike[str] | bytes | Image.Image
Content = str | Picture | api.Part
Prompt = Content | Sequence[Content] | Sequence[api.Message] | api.GenerateRequest

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Options(TypedDict, total=False):
    """protos/v1/inference.proto describes each."""

    model: str
    priority: int
    cache_salt: str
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
    """A picture, from a path, a file's bytes, a PIL image or a URL."""
    level = {"auto": api.DETAIL_HIGH, "low": api.DETAIL_LOW, "high": api.DETAIL_HIGH}[detail]
    if isinstance(source, str) and source.lower().startswith(("http:", "https:", "data:", "file:")):
        return api.Part(image=api.Image(url=source, detail=level))
    if isinstance(source, Image.Image):
        file = io.BytesIO()  # Without loss, and with the tag that says which way is up.
        kind = "PNG" if source.mode in _PNG_MODES else "TIFF"
        orientation = Image.Exif()
        orientation[0x0112] = source.getexif().get(0x0112, 1)
        source.save(file, kind, exif=orientation, compress_level=1)
        source = file.getvalue()
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    return api.Part(image=api.Image(data=data, detail=level))


def message(role: str, *content: Content) -> api.Message:
    """A string is always text. For a picture, pass a `Path`, bytes, a PIL image or `image(...)`."""
    parts = [
        api.Part(text=x) if isinstance(x, str) else x if isinstance(x, api.Part) else image(x)
        for x in content
    ]
    return api.Message(role=role, content=parts)


def build_request(prompt: Prompt, options: Options) -> api.GenerateRequest:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    sampling: dict[str, Any] = dict(options)
    own = {name: sampling.pop(name, None) for name in ("model", "priority", "cache_salt")}
    if isinstance(stop := sampling.get("stop"), str):
        sampling["stop"] = [stop]
    request = api.GenerateRequest()
    if isinstance(prompt, api.GenerateRequest):
        request.CopyFrom(prompt)
    else:
        items: Sequence[Any] = prompt if isinstance(prompt, list | tuple) else [prompt]
        is_chat = all(isinstance(item, api.Message) for item in items)
        request.messages.extend(items if is_chat else [message("user", *items)])
    request.MergeFrom(api.GenerateRequest(**own, sampling=api.Sampling(**sampling)))
    return request
