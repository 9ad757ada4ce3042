"""The route for reranking, in the form that Cohere, Jina and vLLM share."""

import re
from typing import Annotated, Any, Literal

from pydantic import field_validator

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http.bodies import (
    Json,
    OpenModel,
    PoolingBody,
    UInt32,
    widened,
    wrapped_in,
)
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.tasks.registry import RERANK

# The fields in which clients put a document's media, such as Jina's `image`.
MEDIA_FIELD = re.compile(r"(input_)?(image|video|audio)s?(_(urls?|data|bytes|base64|embeds))?")
LONGEST_CUT = 2**32 - 1  # A cut to more tokens than the context has is a cut to the context.


class RerankDocument(OpenModel):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: list[Annotated[RerankDocument, widened(wrapped_in("text"), RerankDocument | str)]]
    top_n: UInt32 = 0
    return_documents: bool = True
    max_tokens_per_doc: UInt32 = 0
    rank_fields: list[Literal["text"]] = []

    @field_validator("documents", mode="before")
    @classmethod
    def _refuse_media(cls, documents: Any) -> Any:
        """A document may have fields of the client's own, but none that the model should see."""
        for index, document in enumerate(documents if isinstance(documents, list) else ()):
            for name, value in document.items() if isinstance(document, dict) else ():
                has_parts = name == "content" and isinstance(value, list)  # This is vLLM's form.
                if value and (has_parts or MEDIA_FIELD.fullmatch(name)):
                    cause = "is not supported; this model reads only a document's text"
                    raise invalid(f"documents[{index}].{name}", cause)
        return documents

    def to_request(self) -> api.RerankRequest:
        cut = self.truncate_prompt_tokens
        return api.RerankRequest(
            query=self.query,
            documents=[document.text for document in self.documents],
            top_n=self.top_n,
            truncate_tokens=LONGEST_CUT if cut < 0 else cut,
            max_tokens_per_doc=self.max_tokens_per_doc,
            **self.common(),
        )


class Rerank(Exchange):
    task = RERANK

    def __init__(self, body: RerankBody) -> None:
        super().__init__(body)
        self._echoed = self.request.documents if body.return_documents else None

    def whole(self, response: api.RerankResponse) -> Json:
        results: list[Json] = [
            {"index": result.index, "relevance_score": result.relevance_score}
            for result in response.results
        ]
        if self._echoed:
            for result in results:
                result["document"] = {"text": self._echoed[result["index"]]}
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
        return {"id": response.request_id, "model": self.model, "results": results, "usage": usage}
