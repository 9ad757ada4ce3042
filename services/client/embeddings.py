"""Reads the response of Embed."""

from dataclasses import dataclass

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.client.optional import Array, float_array


@dataclass(frozen=True)
class PageEmbedding:
    """The embedding of one input, or of one page of it."""

    index: int  # The input's place in the call, from 0.
    page: int  # From 1, for an input with one picture or document. Otherwise 0.
    values: Array  # [width], or [tokens, width] from a model that gives a vector for each token.


def read_pages(response: api.EmbedResponse) -> list[PageEmbedding]:
    pages = []
    for embedding in response.embeddings:
        values = float_array(embedding.values)
        if embedding.vectors:
            values = values.reshape(embedding.vectors, -1)
        pages.append(PageEmbedding(embedding.index, embedding.page, values))
    return pages


def read_matrix(request: api.EmbedRequest, response: api.EmbedResponse) -> Array:
    """Raises ValueError if the rows would not show which input each is of."""
    if any(embedding.vectors for embedding in response.embeddings):
        raise ValueError("this model gives a vector for each token; call embed_pages")
    if 1 < len(request.inputs) < len(response.embeddings):
        raise ValueError("one of these inputs has several pages; call embed_pages")
    return float_array([embedding.values for embedding in response.embeddings])
