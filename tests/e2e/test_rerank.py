"""Reranking with the real ms-marco-MiniLM-L6-v2, and with a tiny XLM-R."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import transformers

import triptych
from support import retrieval
from support.cluster import eventually, local_cluster, paused
from support.retrieval import pair_logits, scores_of
from triptych import AsyncClient, Client
from triptych.runners.execution.encoder_runner import EncoderRunner

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Paris is known for its museums.",
    "",
    "About 3.7 million people live in Berlin.",
    "Les œufs 🚀 和",
    "Berlin is the capital of Germany. " * 70,
    "Paris is known for its museums.",
]
PICTURE = {"type": "image_url", "image_url": "b"}
SHORT = {"query": QUERY, "documents": DOCUMENTS[:3]}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(MARCO) as cluster:
        yield cluster


def post(cluster, route="/v1/rerank", **fields):
    return httpx.post(cluster.url + route, json=SHORT | fields, timeout=60).json()


async def test_scores_are_transformers_with_no_lm_or_store(cluster):
    assert [r.role for r in cluster.status().replicas] == ["gateway", "encoder"]
    logits, tokens = pair_logits(MARCO, QUERY, DOCUMENTS)
    with Client(cluster.address) as client:
        response = client.rerank(QUERY, DOCUMENTS)
        assert (client.model_info().tasks, client.model_info().context_length) == (["rerank"], 512)
        with pytest.raises(triptych.InvalidRequestError, match="task embed; it has rerank"):
            client.embed("a")
    assert np.allclose(scores_of(response), logits, atol=1e-4)
    assert [r.index for r in response.results] == np.argsort(-logits, kind="stable").tolist()
    assert (response.results[0].index, response.usage.prompt_tokens) == (2, tokens)
    async with AsyncClient(cluster.address) as client:
        [best] = (await client.rerank(QUERY, DOCUMENTS[:3], top_n=1)).results
    assert best == response.results[0]


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_the_form_over_http(cluster, route):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[2], "id": 7, "image": None}]
    reply = post(cluster, route, model="tiny", documents=documents, top_n=1, rank_fields=["text"])
    score, usage = reply["results"][0]["relevance_score"], reply["usage"]
    best = {"index": 1, "relevance_score": score, "document": {"text": DOCUMENTS[2]}}
    assert reply == {"id": reply["id"], "model": "tiny", "results": [best], "usage": usage}
    assert usage == dict.fromkeys(("prompt_tokens", "total_tokens"), 37)
    bare = post(cluster, route, return_documents=False, top_n=99)["results"]
    assert (len(bare), bare[0]) == (3, {"index": 2, "relevance_score": score})
    assert route in httpx.get(f"{cluster.url}/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("route", "first", "second"),
    [
        ("/score", "text_1", "text_2"),
        ("/v1/score", "queries", "documents"),
        ("/score", "queries", "items"),
        ("/score", "data_1", "data_2"),
    ],
)
def test_scoring_in_vllms_forms(cluster, route, first, second):
    def score(queries, documents):
        return httpx.post(cluster.url + route, json={first: queries, second: documents}).json()

    ranked = post(cluster)
    scores = [r["relevance_score"] for r in sorted(ranked["results"], key=lambda r: r["index"])]
    reply = score(QUERY, DOCUMENTS[:3])
    assert reply["data"] == [
        {"index": index, "object": "score", "score": own} for index, own in enumerate(scores)
    ]
    assert (reply["object"], reply["usage"]) == ("list", ranked["usage"] | {"completion_tokens": 0})
    [alone] = score("Museums?", DOCUMENTS[0])["data"]
    paired = score([QUERY, "Museums?"], [DOCUMENTS[2], DOCUMENTS[0]])["data"]
    assert [each["score"] for each in paired] == [scores[2], alone["score"]]
    assert score([QUERY] * 2, DOCUMENTS[:3])["error"]["param"] == "queries"
    assert score([QUERY, ""], DOCUMENTS[:2])["error"]["param"] == "queries[1]"


def test_truncation_and_special_text(cluster):
    def score(document, **fields):
        return post(cluster, documents=[document], **fields)["results"][0]["relevance_score"]

    query, documents = f"{QUERY} " * 3, [DOCUMENTS[0][:8], DOCUMENTS[2] * 4]
    logits, _ = pair_logits(MARCO, query, documents, max_length=20)
    ours = [score(document, query=query, truncate_prompt_tokens=20) for document in documents]
    assert np.allclose(ours, logits, atol=1e-4)
    assert score(DOCUMENTS[4], max_tokens_per_doc=4) == score("Berlin is the capital")
    assert score("[SEP]") == score("[ sep ]")


FILLER = "The committee met on Tuesday and approved the budget for the new library. "  # 14 tokens


@pytest.mark.parametrize("before", [35, 80], ids=["across the first window's end", "at the end"])
def test_a_long_document_has_the_score_of_its_best_window(cluster, before):
    document = FILLER * before + "It is so. " + DOCUMENTS[2] + " " + FILLER * (80 - before)
    documents = ["Berlin is a city.", document]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MARCO)
    spans = tokenizer(document, add_special_tokens=False, return_offsets_mapping=True)
    spans = spans.offset_mapping
    width = 512 - 3 - len(tokenizer.tokenize(QUERY))
    starts = [*range(0, len(spans) - width, width - width // 4), len(spans) - width]
    windows = [document[spans[start][0] : spans[start + width - 1][1]] for start in starts]
    logits, tokens = pair_logits(MARCO, QUERY, [documents[0], *windows])
    reply = post(cluster, documents=documents)
    scores = {result["index"]: result["relevance_score"] for result in reply["results"]}
    assert scores == pytest.approx({0: logits[0], 1: logits[1:].max()}, abs=1e-4)
    assert reply["usage"]["prompt_tokens"] == tokens
    assert logits[1:].max() > logits[1] + 3

    for cut in ({"truncate_prompt_tokens": -1}, {"max_tokens_per_doc": width}):
        [result] = post(cluster, documents=[document], **cut)["results"]
        assert result["relevance_score"] == pytest.approx(logits[1], abs=1e-4)


def test_neither_a_text_of_many_characters_nor_a_long_query_loses_its_end(cluster):
    query = "why " * 300 + QUERY
    document = ("x" * 999 + " ") * 40 + DOCUMENTS[2]  # Each long word is one unknown token.
    logits, _ = pair_logits(MARCO, query, [document])
    [result] = post(cluster, query=query, documents=[document])["results"]
    assert result["relevance_score"] == pytest.approx(logits[0], abs=1e-4)
    two_windows = post(cluster, query=query, documents=["a " * 250])
    assert two_windows["usage"]["prompt_tokens"] == 2 * 512


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"query": ""}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": ["a", {"title": "b"}]}, "documents[1].text"),
        ({"documents": ["a", {"text": "a", "image": "b"}]}, "documents[1].content[0]"),
        ({"documents": [{"text": "a", "video_url": {"url": "b"}}]}, "documents[0].video_url"),
        ({"documents": [{"content": [PICTURE]}]}, "documents[0].content[0]"),
        ({"query": {"content": [PICTURE]}}, "query.content[0]"),
        ({"instruction": "Find it"}, "instruction"),
        ({"query": "why " * 400, "documents": ["a " * 200]}, "query"),
        ({"query": "why " * 380, "documents": ["a " * 500] * 2048}, "documents"),
        ({"top_n": -1}, "top_n"),
        ({"truncate_prompt_tokens": 4}, "truncate_tokens"),
        ({"rank_fields": ["title"]}, "rank_fields[0]"),
        ({"max_chunks_per_doc": 4}, "max_chunks_per_doc"),
        ({"model": "other"}, "model"),
    ],
)
def test_refusals(cluster, fields, field):
    assert post(cluster, **fields)["error"]["param"] == field


def test_a_sigmoid_with_keys_limits_records_and_a_lost_encoder(tmp_path, monkeypatch):
    retrieval.unigram_tokenizer().save_pretrained(tmp_path)
    retrieval.write_encoder(tmp_path, "XLMRoberta", "ForSequenceClassification", type_vocab_size=1)
    scores = 1 / (1 + np.exp(-pair_logits(tmp_path, QUERY, DOCUMENTS, max_length=200)[0]))
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    monkeypatch.setattr(EncoderRunner, "measure", lambda _: 1.0)  # So that each gets units.
    with (
        local_cluster(tmp_path, encoders=2, limits={"requests": 1, "request_mb": 1}) as cluster,
        Client(cluster.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        assert post(cluster, "/rerank")["error"]["code"] == "invalid_api_key"
        with pytest.raises(triptych.InvalidRequestError, match="request_mb"):
            client.rerank("a" * 200, ["b"] * 2048, truncate_tokens=200)
        first, second = (r for r in cluster.launcher.replicas if r.status().role == "encoder")
        with paused(first.services[-1].runner, "encode") as entered:
            with paused(second.services[-1].runner, "encode"):  # So that it cannot take every unit.
                answer = threads.submit(client.rerank, QUERY, DOCUMENTS * 2, truncate_tokens=200)
                assert entered.wait(60)
            with pytest.raises(triptych.OverloadedError):
                client.rerank(QUERY, ["a"])
            killing = threads.submit(cluster.kill, first.status().id)
            response = answer.result(60)
        killing.result()
        assert np.allclose(scores_of(response), np.tile(scores, 2), atol=1e-5)
        assert eventually(lambda: cluster.metric('requests_total{outcome="ok"}')) == 1
        page = httpx.get(f"{cluster.url}/admin/status", headers={"x-api-key": "boss"}).json()
        latest = page["recent"][0]
        assert (latest["request_id"], latest["outcome"]) == (response.request_id, "ok")
        assert {stage[1] for stage in latest["stages"]} == {second.status().id}
