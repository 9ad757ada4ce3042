"""Sends one streamed chat request, and notes when each piece of its answer came."""

import base64
import io
import itertools
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import httpx
from PIL.Image import Image


class BenchError(Exception):
    """A request failed, or the server cannot be measured."""


@dataclass
class Timing:
    """When one request was sent, and when each piece of its answer came."""

    sent: float
    pieces: list[float] = field(default_factory=list)
    ended: float = 0.0
    tokens: int = 0

    @property
    def first_token(self) -> float:
        return self.pieces[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        """The seconds between pieces, each of which may hold several tokens."""
        return [later - earlier for earlier, later in itertools.pairwise(self.pieces)]

    @property
    def per_token(self) -> float:
        return (self.ended - self.pieces[0]) / max(1, self.tokens - 1)


def picture_part(picture: Image, detail: str = "auto") -> dict[str, object]:
    """A picture as a message part. Make it before the request, so that compression is not timed."""
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


Part = str | dict[str, object]


class ChatClient:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self._http = http
        self.model = model

    async def ask(self, parts: Sequence[Part], tokens: int) -> Timing:
        """Asks for exactly so many tokens. Raises BenchError."""
        content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        timing = Timing(time.perf_counter())
        try:
            async with self._http.stream("POST", "chat/completions", json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise BenchError(f"HTTP {response.status_code}: {response.text[:300]}")
                async for line in response.aiter_lines():
                    _record_event(line.removeprefix("data:").strip(), timing)
        except (httpx.HTTPError, ValueError) as error:
            raise BenchError(f"the request failed: {error!r}") from None
        timing.ended = time.perf_counter()
        if timing.tokens != tokens:
            raise BenchError(f"got {timing.tokens} of {tokens} tokens; is ignore_eos honoured?")
        timing.pieces = timing.pieces or [timing.ended]  # Tokens can all be invisible.
        return timing


def _record_event(data: str, timing: Timing) -> None:
    if not data.startswith("{"):
        return
    chunk = json.loads(data)
    if "error" in chunk:
        raise BenchError(f"the stream failed: {chunk['error']}")
    if any(choice.get("delta", {}).get("content") for choice in chunk.get("choices", [])):
        timing.pieces.append(time.perf_counter())
    if chunk.get("usage"):
        timing.tokens = chunk["usage"]["completion_tokens"]
