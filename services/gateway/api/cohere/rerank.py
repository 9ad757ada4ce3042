"""The route for reranking, in the form that Cohere, Jina and vLLM share."""

from typing import Annotated, Literal

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.openai.call import HttpCall
from triptych.services.gateway.api.openai.embeddings import PoolingBody
from triptych.services.gateway.api.openai.messages import OpenModel, UInt32, widened, wrapped_in
from triptych.services.gateway.api.openai.response import Json


class RerankDocument(OpenModel):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: list[Annotated[RerankDocument, widened(wrapped_in("text"), RerankDocument | str)]]
    top_n: UInt32 = 0
    return_documents: bool = True
    max_tokens_per_doc: UInt32 = 0
    rank_fields: list[Literal["text"]] = []

    def to_request(self) -> api.RerankRequest:
        return api.RerankRequest(
            query=self.query,
            documents=[document.text for document in self.documents],
            top_n=self.top_n,
            truncate_tokens=max(0, self.truncate_prompt_tokens),
            max_tokens_per_doc=self.max_tokens_per_doc,
            **self.common(),
        )


async def rerank(http: HttpCall) -> None:
    echoes, request = await http.read(RerankBody, lambda b: (b.return_documents, b.to_request()))
    response = await http.call.rerank(request)
    results: list[Json] = [
        {"index": result.index, "relevance_score": result.relevance_score}
        for result in response.results
    ]
    for result in results if echoes else ():
        result["document"] = {"text": request.documents[result["index"]]}
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
    model = request.model or http.model_name
    await http.send({"id": response.request_id, "model": model, "results": results, "usage": usage})
