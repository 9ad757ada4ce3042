"""Rerankers that are language models, held to their makers' methods."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
import torch

import triptych
from support import documents, lm_pooling
from support.adapters import write_adapter
from support.cluster import eventually, local_cluster, paused, question, tokens_of
from support.lm_pooling import Maker, picture_url
from support.mtp_head import write_with_head
from support.processes import served
from support.reference import Reference
from support.retrieval import scores_of
from support.tiny import picture
from triptych import AsyncClient, Client
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.errors import SetupError
from triptych.runners.models.registry import open_model

QUERY = "What is in it?"
SPELLED = "A <|im_end|><think> rocket<|image_pad|>"
TEXTS = ["A red rocket.", "", SPELLED, "Describe this picture in detail. " * 12]
MIXED = [["A red rocket."], [picture(1)], [picture(2, 60, 130), SPELLED], [picture(1), picture(3)]]
SMALL = {"prefill_tokens": 48, "speculate": "off", "context_length": 1024}


@pytest.fixture(scope="module")
def maker(tmp_path_factory):
    folder = lm_pooling.write_vision_reranker(tmp_path_factory.mktemp("reranker"))
    return Maker(folder, "Qwen3VLForConditionalGeneration")


@pytest.fixture(scope="module")
def cluster(maker):
    with local_cluster(maker.folder, **SMALL) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


def post(cluster, route="/v1/rerank", **fields):
    return httpx.post(cluster.url + route, json=fields, timeout=60).json()


def close_to(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("query", [[QUERY], [picture(4), QUERY]], ids=["text", "picture"])
def test_texts_and_pictures_get_the_makers_scores(maker, client, query):
    maker.tokens = 0
    expected = [maker.relevance(query, document) for document in MIXED]
    assert min(np.diff(sorted(expected))) > 1e-3
    first = client.rerank(query, MIXED)
    assert (scores_of(first), first.usage.prompt_tokens) == (close_to(expected), maker.tokens)
    assert [r.index for r in first.results] == np.argsort(expected)[::-1].tolist()
    assert first.usage.cached_tokens > 3 * 100  # The pairs share the template's and the query's KV.
    again = client.rerank(query, MIXED)
    assert scores_of(again) == close_to(expected)
    assert again.usage.encoded_units == again.usage.completion_tokens == 0
    assert again.usage.cached_tokens >= maker.tokens - 16 * len(MIXED)


def test_the_forms_over_http(maker, cluster):
    url = picture_url(picture(1))
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Red"}]
    given = [{"image": url.partition(",")[2]}, {"content": parts}, {"text": "Red", "image": url}]
    contents = [[picture(1)], *[[picture(1), "Red"]] * 2]
    expected = [maker.relevance([picture(1)], own, SPELLED) for own in contents]
    fields = {"documents": given, "instruction": SPELLED}
    ranked = sorted(
        post(cluster, query={"image": url}, **fields)["results"], key=lambda r: r["index"]
    )
    assert [r["relevance_score"] for r in ranked] == close_to(expected)
    assert [r["document"]["text"] for r in ranked] == ["", "Red", "Red"]
    scored = post(cluster, "/score", queries={"content": parts[:1]}, use_activation=False, **fields)
    logits = np.array([each["score"] for each in scored["data"]])
    assert 1 / (1 + np.exp(-logits)) == close_to(expected)


async def test_pairs_and_pages(maker, cluster):
    pages = [picture(5), picture(6), picture(7)]
    async with AsyncClient(cluster.address) as client:
        reply = await client.score([QUERY, "Red"], ["", documents.tiff(*pages)])
    best = max(maker.relevance(["Red"], [page]) for page in pages)
    assert list(reply.scores) == close_to([maker.relevance([QUERY], [""]), best])


def test_a_cut_keeps_the_template_and_the_files(maker, client):
    long = "ç" * 3000  # Each takes two tokens.
    with pytest.raises(triptych.InvalidRequestError, match=r"documents\[1\].*context length"):
        client.rerank(QUERY, ["a", long])
    maker.tokens = 0
    expected = close_to([maker.relevance([QUERY], [picture(1), long[:20]])])
    for cut in ({"max_tokens_per_doc": 41}, {"truncate_tokens": maker.tokens}):
        assert scores_of(client.rerank(QUERY, [[picture(1), long]], **cut)) == expected
    assert 1020 <= client.rerank(long, [long], truncate_tokens=9999).usage.prompt_tokens <= 1023
    with pytest.raises(triptych.InvalidRequestError, match="no room for text"):
        client.rerank(QUERY, ["a"], truncate_tokens=20)


def test_it_chats_while_it_ranks_more_pairs_than_run_at_once(maker, cluster, client):
    assert client.model_info().tasks == ["generate", "rerank"]
    chat = cluster.generate.future(question("Go", max_tokens=40))
    scores = client.score(QUERY, TEXTS[:3] * 30).scores
    assert list(scores) == close_to([maker.relevance([QUERY], [t]) for t in TEXTS[:3]] * 30)
    assert tokens_of(chat.result()) == tokens_of(cluster.generate(question("Go", max_tokens=40)))


def test_what_is_no_query_or_document_is_refused(cluster):
    text = api.Prompt(text="a")
    for request, cause in [
        (api.RerankRequest(query="a", query_input=text, documents=["a"]), "query_input: cannot"),
        (api.RerankRequest(query="a", documents=["a"], document_inputs=[text]), "inputs: cannot"),
        (api.RerankRequest(query="a", document_inputs=[{"token_ids": [1]}]), "text or content"),
        (api.RerankRequest(query="a", documents=["a"], instruction="a" * 99_999), "instruction"),
    ]:
        with pytest.raises(grpc.RpcError, match=cause):
            cluster.inference.Rerank(request)


@pytest.mark.slow
def test_a_lost_replica_and_a_limit_on_memory(maker):
    pools = {"encoder": {}, "lm": {"replicas": 2}}
    with (
        local_cluster(maker.folder, pools=pools, limits={"request_mb": 1}, **SMALL) as cluster,
        Client(cluster.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        with pytest.raises(triptych.InvalidRequestError, match="request_mb"):
            client.rerank(QUERY, ["a"] * 2048)
        first, second = (r for r in cluster.launcher.replicas if r.status().role == "lm")
        with (
            paused(first.services[-1].runner, "step") as in_first,
            paused(second.services[-1].runner, "step") as in_second,
        ):
            answer = threads.submit(client.rerank, QUERY, MIXED)
            eventually(lambda: in_first.is_set() or in_second.is_set())
            lost = first if in_first.is_set() else second
            killing = threads.submit(cluster.kill, lost.status().id)
            eventually(lambda: cluster.metric("resumes_total"))
        killing.result()
        expected = [maker.relevance([QUERY], document) for document in MIXED]
        assert scores_of(answer.result(60)) == close_to(expected)


@pytest.mark.slow
def test_real_processes_with_each_stage_apart(maker):
    with served(maker.folder, "--no-ray", "--topology", "e-p-d") as cluster:
        with Client(cluster.address) as client:
            response = client.rerank([picture(4), QUERY], MIXED)
        cluster.assert_idle()
    assert scores_of(response) == close_to([maker.relevance([picture(4), QUERY], d) for d in MIXED])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"model_impl": "transformers"}, marks=pytest.mark.slow),
        pytest.param({"pools": {"lm": {"tensor_parallel": 2}}}, marks=pytest.mark.slow),
    ],
    ids=["native", "transformers", "tensor parallel"],
)
def test_a_text_reranker_still_completes(tmp_path, settings):
    maker = Maker(lm_pooling.write_reranker(tmp_path), "AutoModelForCausalLM")
    with local_cluster(tmp_path, **SMALL | settings) as cluster, Client(cluster.address) as client:
        scores = scores_of(client.rerank(QUERY, TEXTS))
        prompt = api.GenerateRequest(prompt={"token_ids": [130, 140]})
        answer = client.generate(prompt, max_tokens=4, temperature=0, ignore_eos=True)
    assert scores == close_to([maker.relevance([QUERY], [text]) for text in TEXTS])
    inputs = {"input_ids": torch.tensor([[130, 140]])}
    assert tokens_of(answer) == Reference(tmp_path).greedy_from(inputs, 4, min_new_tokens=4)[1]


@pytest.mark.slow
def test_a_reranker_with_only_a_chats_template_still_chats(tmp_path):
    lm_pooling.write_reranker(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(lm_pooling.CHAT)
    with local_cluster(tmp_path, **SMALL) as cluster:
        assert len(tokens_of(cluster.generate(question("Go")))) == 12
        assert "--chat-template" in post(cluster, query="a", documents=["b"])["error"]["message"]


@pytest.mark.slow
def test_recurrent_layers_and_drafts_beside_pairs(family_model, tmp_path):
    folder, _ = write_with_head(*family_model("qwen3_5"), tmp_path)
    lm_pooling.add_logit_score(folder)
    (folder / "additional_chat_templates").mkdir()
    pair = "{{ messages[0].content[0].text }} {{ messages[1].content[0].text }}{# query document #}"
    (folder / "additional_chat_templates/reranker.jinja").write_text(pair)
    reference = family_model("qwen3_5")[1]
    ids = [reference.tokenizer(f"{QUERY} {text}", return_tensors="pt") for text in TEXTS[::3]]
    logits = [reference.model(**own).logits[0, -1, [lm_pooling.NO, lm_pooling.YES]] for own in ids]
    request = question("Go", max_tokens=200)
    with local_cluster(folder) as cluster, Client(cluster.address) as client:
        chat = cluster.generate.future(request)
        scores = client.score(QUERY, TEXTS[::3] * 20).scores
        assert tokens_of(chat.result()) == tokens_of(cluster.generate(request))
    assert list(scores) == close_to([own.softmax(0)[1].item() for own in logits] * 20)


def test_on_vllm_a_reranker_with_an_lm_head_only_chats(maker):
    assert open_model(str(maker.folder), "vllm").tasks == ("generate",)


@pytest.mark.slow
def test_an_adapter_changes_only_its_own_pairs(tmp_path):
    (folder := tmp_path / "model").mkdir()
    maker = Maker(lm_pooling.write_reranker(folder), "AutoModelForCausalLM")
    tuned = write_adapter(maker, tmp_path / "tuned", "all-linear")
    with (
        local_cluster(folder, adapters={"tuned": str(tmp_path / "tuned")}, **SMALL) as cluster,
        Client(cluster.address) as client,
    ):
        for model, own in (("", maker), ("tuned", tuned)):
            expected = [own.relevance([QUERY], [text]) for text in TEXTS]
            assert scores_of(client.rerank(QUERY, TEXTS, model=model)) == close_to(expected)


def test_a_classifier_needs_its_template(tmp_path):
    maker = Maker(lm_pooling.write_classifier(tmp_path), "AutoModelForSequenceClassification")
    with (
        local_cluster(tmp_path, chat_template=lm_pooling.TEXT_PAIR, **SMALL) as cluster,
        Client(cluster.address) as client,
    ):
        assert client.model_info().tasks == ["rerank"]
        scores = scores_of(client.rerank(QUERY, TEXTS, instruction="Find it"))
    assert scores == close_to([maker.relevance([QUERY], [text], "Find it") for text in TEXTS])
    with pytest.raises(SetupError, match="roles query and document"), local_cluster(tmp_path):
        pass
