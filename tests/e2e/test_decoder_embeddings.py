"""A tiny decoder that is shipped as Qwen3-Embedding is."""

import httpx
import numpy as np
import openai
import pytest
import transformers

from support import retrieval
from support.cluster import local_cluster
from support.retrieval import PROMPTS, hidden_states, unit_length, update_json
from triptych import Client, InvalidRequestError

TEXTS = ["What is in it?", " A red rocket. " * 40, "和"]


def tokenized(folder, texts, **options):
    return transformers.AutoTokenizer.from_pretrained(folder)(texts, **options).input_ids


def last_states(folder, texts, **options):
    states = hidden_states(folder, tokenized(folder, texts, **options))
    return np.stack([rows[-1] for rows in states])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return retrieval.write_decoder(tmp_path_factory.mktemp("qwen3"), max_position_embeddings=2600)


@pytest.fixture(scope="module")
def cluster(folder):
    with local_cluster(folder) as cluster:
        yield cluster


@pytest.fixture
def create(cluster):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")

    def create(texts, **fields):
        reply = client.embeddings.create(model="tiny", input=texts, extra_body=fields)
        return np.array([row.embedding for row in reply.data], np.float32)

    return create


def test_it_runs_on_encoders_with_its_prompts_and_shorter_dimensions(cluster, folder, create):
    assert [r.role for r in cluster.status().replicas] == ["gateway", "encoder"]
    assert np.allclose(create(TEXTS), unit_length(last_states(folder, TEXTS)), atol=2e-5)
    queries = last_states(folder, [PROMPTS["query"] + text for text in TEXTS])
    short = create(TEXTS, prompt_name="query", dimensions=10)
    assert np.allclose(short, unit_length(queries[:, :10]), atol=1e-4)
    with Client(cluster.address) as client:
        assert np.array_equal(client.embed(TEXTS, prompt_name="query", dimensions=10), short)
        info = client.model_info()
    assert (info.tasks, info.prompt_names, info.dimensions) == (["embed"], list(PROMPTS), 48)


def test_a_text_of_several_chunks_keeps_its_end_token_when_it_is_cut(folder, create):
    long = " ".join(map(str, range(1500)))
    theirs = last_states(folder, [long], truncation=True, max_length=2600)
    assert np.allclose(create(long, truncate_prompt_tokens=-1), unit_length(theirs), atol=1e-4)


def test_token_ids_and_text_that_spells_the_end_token(cluster, folder, create):
    assert np.array_equal(create(tokenized(folder, TEXTS)), create(TEXTS))
    theirs = last_states(folder, ["a<|endoftext|>"], split_special_tokens=True)
    assert np.allclose(create("a<|endoftext|>"), unit_length(theirs), atol=2e-5)


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ({"dimensions": 49}, "dimensions", "at most this model's 48"),
        ({"prompt_name": "passage"}, "prompt_name", "it has query, document"),
        ({"input": [70, 0], "prompt_name": "query"}, "prompt_name", "is token ids"),
        ({"input": [70, 71]}, "input[0]", "must end with 0"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, "truncation_side", "its end"),
    ],
)
def test_refusals(cluster, body, field, cause):
    error = httpx.post(f"{cluster.url}/v1/embeddings", json={"input": "a"} | body).json()["error"]
    assert (error["param"], cause in error["message"]) == (field, True)


def test_a_default_prompt_that_is_not_pooled_and_a_sliding_window(tmp_path):
    folder = retrieval.write_decoder(tmp_path, "Mistral", sliding_window=64)
    retrieval.add_pooling(folder, normalize=False, include_prompt=False)
    changes = {"default_prompt_name": "query", "truncate_dim": 20}
    update_json(folder, "config_sentence_transformers.json", **changes)
    prompt, *texts = tokenized(folder, [PROMPTS["query"], PROMPTS["query"] + " red", " red"])
    prompted, bare = (rows[:, :20] for rows in hidden_states(folder, texts))
    with local_cluster(folder) as cluster, Client(cluster.address) as client:
        assert np.allclose(client.embed(" red"), prompted[len(prompt) - 1 :].mean(0), atol=1e-4)
        assert np.allclose(client.embed(" red", prompt_name=""), bare.mean(0), atol=1e-4)
        with pytest.raises(InvalidRequestError, match=r"sliding window.* length of 64"):
            client.embed(" red" * 64)
