"""The route for reranking, in the form that Cohere, Jina and vLLM share."""

from typing import Literal

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.cohere.inputs import Inputs, OneInput, ScoringBody
from triptych.services.gateway.api.http.bodies import Json, UInt32
from triptych.services.gateway.api.http.exchange import Exchange
from triptych.services.gateway.tasks.registry import RERANK


class RerankBody(ScoringBody):
    query: OneInput
    documents: Inputs
    top_n: UInt32 = 0
    return_documents: bool = True
    rank_fields: list[Literal["text"]] = []

    def to_request(self) -> api.RerankRequest:
        request = api.RerankRequest(top_n=self.top_n, **self.options())
        self.query.write_into(request.query_input)
        for document in self.documents:
            document.write_into(request.document_inputs.add())
        return request


class Rerank(Exchange):
    task = RERANK

    def __init__(self, body: RerankBody) -> None:
        super().__init__(body)
        self._echoed = [own.all_text for own in body.documents] if body.return_documents else None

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
