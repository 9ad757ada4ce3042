"""Embedders that are language models, held to their makers' methods."""

import httpx
import numpy as np
import pytest

import triptych
from support import documents, lm_pooling, retrieval
from support.cluster import local_cluster
from support.gpus import gpu  # noqa: F401
from support.lm_pooling import Maker, max_sim, picture_url
from support.processes import served
from support.retrieval import scores_of, unit_length, update_json
from support.tiny import picture
from triptych import Client
from triptych.runners.interface.errors import SetupError
from triptych.runners.models.registry import open_model
from triptych.services.cli.doctor import doctor
from triptych.services.cluster.preflight import complete_config
from triptych.services.config.topology import Device
from triptych.services.config.validation import ConfigError, parse_config

SPELLED = "A <|im_end|><|endoftext|> rocket<|image_pad|>"
MIXED = [["A red rocket."], [picture(1)], [picture(2, 60, 130), SPELLED], [picture(1), picture(3)]]
ALONE = ["What is in it?", picture(1, 130, 130), SPELLED, picture(2, 60, 130)]
# A prompt takes several steps, and the head takes a step's rows in several runs.
SMALL = {"prefill_tokens": 24, "max_sequences": 5, "context_length": 512}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Maker(lm_pooling.write_vision_embedder(tmp_path_factory.mktemp("qwen")), "Qwen3VLModel")


@pytest.fixture(scope="module")
def colqwen(tmp_path_factory):
    folder = lm_pooling.write_colqwen2(tmp_path_factory.mktemp("colqwen"))
    return Maker(folder, "ColQwen2ForRetrieval")


@pytest.fixture(scope="module")
def cluster(qwen):
    with local_cluster(qwen.folder, **SMALL) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def late_cluster(colqwen):
    with local_cluster(colqwen.folder, **SMALL) as cluster:
        yield cluster


def post(cluster, **fields):
    return httpx.post(f"{cluster.url}/v1/embeddings", json=fields, timeout=60).json()


def vectors(reply):
    return [np.array(each["embedding"]) for each in reply["data"]]


def embed_each(cluster, inputs):
    with Client(cluster.address) as client:
        return [page.values for page in client.embed_pages(inputs)]


def assert_same(ours, expected, tolerance=1e-4):
    assert len(ours) == len(expected)
    for own, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(own, wanted, atol=tolerance)


def test_texts_and_pictures_get_the_makers_vectors(qwen, cluster):
    expected = [qwen.vector(content) for content in MIXED]
    assert_same(embed_each(cluster, MIXED), expected)
    encoded = cluster.metric("encoded_units_total")
    cached = cluster.metric("cached_tokens_total")
    assert_same(embed_each(cluster, MIXED), expected)
    assert cluster.metric("encoded_units_total") == encoded == 3
    assert cluster.metric("cached_tokens_total") >= cached + 4 * 32


def test_prompts_messages_and_dimensions(qwen, cluster):
    qwen.tokens = 0
    expected = qwen.vector([picture(1), "Red"], "Find it.")
    url = picture_url(picture(1))
    reply = post(cluster, input=[{"image": url, "text": "Red"}], prompt_name="query", dimensions=8)
    assert_same(vectors(reply), [unit_length(expected[:8])])
    assert reply["usage"]["prompt_tokens"] == qwen.tokens
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Red"}]
    chat = [{"role": "system", "content": "Find it."}, {"role": "user", "content": parts}]
    assert_same(vectors(post(cluster, messages=chat)), [expected])
    # vLLM's examples open the assistant's turn in this way.
    chat.append({"role": "assistant", "content": ""})
    reply = post(cluster, messages=chat, continue_final_message=True, add_special_tokens=True)
    assert_same(vectors(reply), [expected])


def test_cuts_and_refusals(qwen, cluster):
    qwen.tokens = 0
    expected = qwen.vector(["x" * 9])
    assert_same(
        vectors(post(cluster, input="x" * 999, truncate_prompt_tokens=qwen.tokens)), [expected]
    )
    assert post(cluster, input="x" * 999, truncate_prompt_tokens=-1)["usage"]["total_tokens"] == 511
    for fields, field in [
        ({"input": ["a", "x" * 999]}, "input[1]"),
        ({"input": [1, 2]}, "input[0]"),
        ({"messages": [{"role": "user", "content": "a"}], "prompt_name": "query"}, "prompt_name"),
        ({"input": {"image": picture_url(picture(1))}, "continue_final_message": True}, None),
    ]:
        assert post(cluster, **fields)["error"]["param"] == (field or "continue_final_message")
    chat = httpx.post(f"{cluster.url}/v1/completions", json={"prompt": "a"}).json()
    assert "lacks the task generate; it has embed" in chat["error"]["message"]


def test_an_embedder_scores_by_cosine(qwen, cluster):
    cosines = [qwen.vector(["Red"]) @ qwen.vector(content) for content in MIXED]
    with Client(cluster.address) as client:
        assert list(client.score("Red", MIXED).scores) == pytest.approx(cosines, abs=1e-4)
        assert scores_of(client.rerank("Red", MIXED)) == pytest.approx(cosines, abs=1e-4)
        with pytest.raises(triptych.InvalidRequestError, match="instruction"):
            client.score("Red", "a", instruction="Find it")


def test_each_token_gets_the_makers_vector_whatever_is_cached(colqwen, late_cluster):
    expected = list(map(colqwen.token_vectors, ALONE))
    assert_same(embed_each(late_cluster, ALONE), expected)
    with late_cluster.preempting(every=5):
        assert_same(embed_each(late_cluster, ALONE * 2), expected * 2)
    assert late_cluster.metric("cached_tokens_total") == 0
    assert late_cluster.metric("encoded_units_total") == 2
    mixed = post(late_cluster, input={"text": "a", "image": picture_url(picture(1))})
    assert "one picture or one text" in mixed["error"]["message"]


def test_late_interaction_ranks_by_the_best_page(colqwen, late_cluster):
    pages = [picture(4), picture(5)]
    query = colqwen.token_vectors("Red")
    first, second, text = (max_sim(query, colqwen.token_vectors(x)) for x in (*pages, "A rocket"))
    with Client(late_cluster.address) as client:
        ranked = client.rerank("Red", [*pages, documents.tiff(*pages), "A rocket"])
    assert scores_of(ranked) == pytest.approx([first, second, max(first, second), text], abs=1e-3)


@pytest.mark.slow
def test_real_processes_with_each_stage_apart(qwen, colqwen):
    for maker, inputs, method in (
        (qwen, MIXED, qwen.vector),
        (colqwen, ALONE, colqwen.token_vectors),
    ):
        with served(maker.folder, "--no-ray", "--topology", "e-p-d") as cluster:
            assert_same(embed_each(cluster, inputs), list(map(method, inputs)))
            cluster.assert_idle()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"pools": {"encoder": {}, "lm": {"tensor_parallel": 2}}}, 1e-4),
        ({"pools": {"encoder": {}, "lm": {"device": "gpu"}}}, 1e-4),
        ({"precision": "int8"}, 0.05),
    ],
    ids=["tensor parallel", "gpu", "int8"],
)
def test_other_runners(qwen, colqwen, settings, tolerance, request):
    if "gpu" in str(settings):
        request.getfixturevalue("gpu")
    with local_cluster(qwen.folder, **SMALL | settings) as cluster:
        assert_same(embed_each(cluster, MIXED[1:2]), [qwen.vector(MIXED[1])], tolerance)
    with local_cluster(colqwen.folder, **SMALL | settings) as cluster:
        assert_same(embed_each(cluster, ["Red"]), [colqwen.token_vectors("Red")], tolerance)


@pytest.mark.slow
def test_colqwen2_on_qwen2_5_vl(tmp_path):
    lm_pooling.write_colqwen2(tmp_path, lm_pooling.QWEN2_5_VL)
    maker = Maker(tmp_path, "ColQwen2ForRetrieval")
    with local_cluster(tmp_path, **SMALL) as cluster:
        assert_same(embed_each(cluster, ALONE), list(map(maker.token_vectors, ALONE)))


def test_an_embedder_on_encoders_scores_by_cosine_too(tmp_path):
    retrieval.unigram_tokenizer().save_pretrained(tmp_path)
    retrieval.add_pooling(retrieval.write_encoder(tmp_path, "XLMRoberta"), normalize=False)
    with local_cluster(tmp_path) as cluster, Client(cluster.address) as client:
        first, second, third = unit_length(client.embed(["a", "b c", "d"]))
        scores = client.score(["a", "b c"], ["d", "a"]).scores
        assert list(scores) == pytest.approx([first @ third, second @ first], abs=1e-5)
        assert client.rerank("a", ["d", "", "a"]).results[0].index == 2


def check(folder, **settings):
    return complete_config(parse_config({"model": str(folder), **settings}))


def test_engines_that_cannot_pool_refuse_by_name(qwen, colqwen, capsys):
    for maker, kind in ((qwen, "qwen3_vl"), (colqwen, "colqwen2")):
        for own, cause in (({"engine": "vllm"}, "vllm engine"), ({"device": "neuron"}, "Neuron")):
            with pytest.raises(
                (SetupError, ConfigError), match=f"{cause} cannot serve this {kind}"
            ):
                check(maker.folder, pools={"encoder": {}, "lm": own})
        doctor(None, str(maker.folder), Device.CPU, "auto")
        assert "embed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "colpali"}, "colpali embedder is not supported: its PaliGemma"),
        ({"model_type": "colqwen2", "vlm_config": {"model_type": "llava"}}, "colqwen2 on llava"),
    ],
)
def test_other_backbones_are_refused_by_name(tmp_path, config, cause):
    update_json(tmp_path, "config.json", **config)
    with pytest.raises(SetupError, match=cause):
        open_model(str(tmp_path))
