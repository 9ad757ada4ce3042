"""Embeddings with the real all-MiniLM-L6-v2."""

import json
import shutil

import grpc
import numpy as np
import openai
import pytest
import torch
import transformers

from support.cluster import local_cluster, question
from support.processes import MINILM, triptych
from triptych import Client, InvalidRequestError
from triptych.runners.loading.checkpoint import Checkpoint

TEXTS = [
    "A cat.",
    "Les œufs 🚀 和",
    " ",
    "word " * 254,
    *(f"Sentence {n}, " * (n % 17 + 1) for n in range(70)),
]


def hidden_states(texts):
    tokenizer, model = (
        kind.from_pretrained(MINILM)
        for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    with torch.no_grad():
        inputs = (
            tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in texts
        )
        return [model(**one).last_hidden_state[0].numpy() for one in inputs]


def assert_close(ours, theirs):
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() > 0.9999


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(MINILM, encoders=2) as cluster:
        yield cluster


def test_embeddings_are_transformers_with_no_lm_or_store(cluster):
    assert [r.role for r in cluster.status().replicas] == ["gateway", "encoder", "encoder"]
    expected = hidden_states(TEXTS)
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")
    for options in ({}, {"encoding_format": "float", "dimensions": 384}):
        reply = client.embeddings.create(model="tiny", input=TEXTS, **options)
        ours = np.array([row.embedding for row in reply.data], np.float32)
        assert_close(ours, np.stack([rows.mean(0) for rows in expected]))
        assert reply.usage.prompt_tokens == sum(map(len, expected))
    assert np.allclose(np.linalg.norm(ours, axis=1), 1)
    [by_ids] = client.embeddings.create(model="tiny", input=[101, 1037, 4937, 1012, 102]).data
    assert np.array_equal(np.float32(by_ids.embedding), ours[0])


def test_long_empty_and_special_text(cluster):
    long = "many words " * 9999
    with Client(cluster.address) as client:
        assert_close(client.embed(long, truncate=True), hidden_states([long])[0].mean(0)[None])
        for texts, cause in (
            ([], "1 to 2048"),
            (["a", ""], r"input\[1\]"),
            (long, "length of 256"),
        ):
            with pytest.raises(InvalidRequestError, match=cause):
                client.embed(texts)
        assert np.array_equal(*client.embed(["[SEP]", "[ sep ]"]))
    with pytest.raises(grpc.RpcError, match="lacks the task generate; it has embed"):
        cluster.generate(question("Go"))


def test_what_langchain_and_vllms_clients_send(cluster):
    create = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused").embeddings.create
    for foreign in ([9906, 1917], [99_000, 13]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
            create(model="tiny", input=[foreign])
    cut = create(model="tiny", input="word " * 999, extra_body={"truncate_prompt_tokens": 128})
    assert (cut.usage.prompt_tokens, cut.data) == (
        128,
        create(model="tiny", input="word " * 126).data,
    )
    spread, close = create(model="tiny", input=["A" + " \n" * 99_999 + "cat.", "A cat."]).data
    assert spread.embedding == close.embedding


def test_a_batch_of_embedding_requests(cluster, tmp_path):
    rows = [("a", "/v1/embeddings"), ("b", "/v1/images"), ("c", "/v1/embeddings")]
    bodies = [{"input": TEXTS[:2]}, {}, {"input": []}]
    lines = [
        {"custom_id": id_, "url": url, "body": body}
        for (id_, url), body in zip(rows, bodies, strict=True)
    ]
    (source := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    for summary in ("1 answered, 2 failed", "0 answered, 2 failed, 1 done earlier"):
        result = triptych("batch", source, out := tmp_path / "out", "--address", cluster.address)
        assert (
            result.returncode,
            summary in result.stderr,
            f"{source}:3: input" in result.stderr,
        ) == (1, True, True)
    records = {
        record["custom_id"]: record for record in map(json.loads, out.read_text().splitlines())
    }
    assert (sorted(records), records["b"]["error"]["line"]) == (["a", "b", "c"], 2)
    reply = openai.types.CreateEmbeddingResponse.model_validate(records["a"]["response"]["body"])
    assert_close(
        np.array([row.embedding for row in reply.data]),
        np.stack([x.mean(0) for x in hidden_states(TEXTS[:2])]),
    )


def test_the_checkpoints_own_pooling_is_used(tmp_path):
    folder = shutil.copytree(Checkpoint.open(MINILM).folder, tmp_path / "model")
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    (folder / "modules.json").write_text(
        json.dumps(json.loads((folder / "modules.json").read_text())[:2])
    )
    with local_cluster(folder) as cluster, Client(cluster.address) as client:
        assert np.allclose(
            client.embed(TEXTS[:2]), [rows[0] for rows in hidden_states(TEXTS[:2])], atol=1e-4
        )


def test_a_chat_model_refuses_to_embed(shared_cluster):
    with (
        Client(shared_cluster.address) as client,
        pytest.raises(InvalidRequestError, match="task embed"),
    ):
        client.embed("a")
