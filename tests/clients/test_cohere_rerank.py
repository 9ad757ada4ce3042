import cohere
import pytest

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Paris has museums.", "Berlin has 3.7 million people.", "Berlin is a city. " * 400]


def test_both_versions_of_the_client(url):
    first = cohere.Client("unused", base_url=url).rerank(
        query=QUERY, documents=[{"text": text} for text in DOCUMENTS], return_documents=True
    )
    assert [result.document.text for result in first.results] == [DOCUMENTS[i] for i in (1, 2, 0)]
    client = cohere.ClientV2("unused", base_url=url)
    second = client.rerank(
        model=MODEL, query=QUERY, documents=DOCUMENTS, top_n=1, max_tokens_per_doc=4096
    )
    assert [(result.index, result.relevance_score) for result in second.results] == [
        (1, first.results[0].relevance_score)
    ]
    with pytest.raises(cohere.BadRequestError, match="must be 1 to 2048"):
        client.rerank(model=MODEL, query=QUERY, documents=[])
