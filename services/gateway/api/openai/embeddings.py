"""OpenAI's route for embeddings."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.messages import Int32, UInt32
from triptych.services.gateway.api.openai.request import CommonBody, Prompts, prompt_message
from triptych.services.gateway.api.openai.response import Json
from triptych.services.gateway.request.errors import invalid


class PoolingBody(CommonBody):
    """The fields that embedding and reranking share."""

    # As in vLLM, -1 is the context length.
    truncate_prompt_tokens: Annotated[Int32, Field(ge=-1)] = 0

    @model_validator(mode="before")
    @classmethod
    def _refuse_left_truncation(cls, data: Any) -> Any:
        """StrictModel drops "left", which is how a prompt is cut. These are cut at the end."""
        cuts = isinstance(data, dict) and data.get("truncate_prompt_tokens")
        if cuts and data.get("truncation_side") == "left":
            raise invalid("truncation_side", "is not supported; a text is cut at its end")
        return data


class EmbeddingsBody(PoolingBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: UInt32 = 0
    prompt_name: str | None = None

    def to_request(self) -> api.EmbedRequest:
        return api.EmbedRequest(
            inputs=map(prompt_message, self.input),
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            truncate=self.truncate_prompt_tokens < 0,
            truncate_tokens=max(0, self.truncate_prompt_tokens),
            **self.common(),
        )


async def embed(http: HttpCall) -> None:
    encoding, request = await http.read(
        EmbeddingsBody, lambda b: (b.encoding_format, b.to_request())
    )
    response = await http.call.embed(request)
    await http.send(embeddings_body(response, request.model or http.model_name, encoding))


def embeddings_body(response: api.EmbedResponse, model: str, encoding: str) -> Json:
    data = []
    for index, embedding in enumerate(response.embeddings):
        row = np.array(embedding.values, "<f4")
        values = base64.b64encode(row.tobytes()).decode() if encoding == "base64" else row.tolist()
        data.append({"object": "embedding", "index": index, "embedding": values})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
    return {"object": "list", "data": data, "model": model, "usage": usage}
