"""vLLM's route for scoring pairs."""

import time
from typing import Any

from pydantic import model_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.cohere.inputs import Inputs, ScoringBody
from triptych.services.gateway.api.http.bodies import Json
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.registry import SCORE

# The other names that vLLM takes for the two lists.
ALIASES = {
    "text_1": "queries",
    "data_1": "queries",
    "text_2": "documents",
    "data_2": "documents",
    "items": "documents",
}


class ScoreBody(ScoringBody):
    """`text_1` and `data_1` also mean `queries`; `text_2`, `data_2` and `items`, `documents`."""

    queries: Inputs
    documents: Inputs

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        renamed = {name: value for name, value in data.items() if name not in ALIASES}
        for alias, name in ALIASES.items():
            if data.get(alias) is not None:
                if renamed.get(name) is not None:
                    raise invalid(alias, f"gives the {name} a second time")
                renamed[name] = data[alias]
        return renamed

    def to_request(self) -> api.ScoreRequest:
        request = api.ScoreRequest(**self.options())
        for query in self.queries:
            query.write_into(request.queries.add())
        for document in self.documents:
            document.write_into(request.documents.add())
        return request


class Score(Exchange):
    task = SCORE

    def whole(self, response: api.ScoreResponse) -> Json:
        data = [
            {"index": index, "object": "score", "score": score}
            for index, score in enumerate(response.scores)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
        return {
            "id": response.request_id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "data": data,
            "usage": usage | {"completion_tokens": 0},
        }
