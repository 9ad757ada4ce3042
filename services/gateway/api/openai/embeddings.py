"""OpenAI's route for embeddings."""

import base64
import itertools
from typing import Literal

import numpy as np

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import Json, PoolingBody, UInt32
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.api.http.json_answer import LazyList
from triptych.services.gateway.api.openai.request import Prompts, prompt_message
from triptych.services.gateway.tasks.registry import EMBED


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


class Embeddings(Exchange):
    task = EMBED

    def __init__(self, body: EmbeddingsBody) -> None:
        super().__init__(body)
        self._as_base64 = body.encoding_format == "base64"

    def whole(self, response: api.EmbedResponse) -> Json:
        data = map(self._write_embedding, itertools.count(), response.embeddings)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
        return {"object": "list", "data": LazyList(data), "model": self.model, "usage": usage}

    def _write_embedding(self, index: int, embedding: api.Embedding) -> Json:
        row = np.array(embedding.values, "<f4")
        values = base64.b64encode(row.tobytes()).decode() if self._as_base64 else row.tolist()
        return {"object": "embedding", "index": index, "embedding": values}
