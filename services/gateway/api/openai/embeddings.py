"""OpenAI's route for embeddings."""

import base64
from typing import Any, Literal

import numpy as np
from pydantic import field_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.messages import UInt32
from triptych.services.gateway.api.openai.request import CommonBody, prompt_message


class EmbeddingsBody(CommonBody):
    input: list[str | list[UInt32]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: UInt32 = 0
    truncate_prompt_tokens: Literal[-1] | None = None  # As in vLLM, -1 is the context length.

    @field_validator("input", mode="before")
    @classmethod
    def _one_input(cls, value: Any) -> Any:
        is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if isinstance(value, str) or is_tokens else value

    def to_request(self) -> api.EmbedRequest:
        truncate = bool(self.truncate_prompt_tokens)
        inputs = map(prompt_message, self.input)
        return api.EmbedRequest(
            inputs=inputs, dimensions=self.dimensions, truncate=truncate, **self.common()
        )


async def embed(http: HttpCall) -> None:
    encoding, request = await http.read(
        EmbeddingsBody, lambda b: (b.encoding_format, b.to_request())
    )
    response, data = await http.call.embed(request), []
    for index, embedding in enumerate(response.embeddings):
        row = np.array(embedding.values, "<f4")
        values = base64.b64encode(row.tobytes()).decode() if encoding == "base64" else row.tolist()
        data.append({"object": "embedding", "index": index, "embedding": values})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
    model = request.model or http.gateway.model.info().name
    await http.send({"object": "list", "data": data, "model": model, "usage": usage})
