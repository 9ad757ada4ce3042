"""Sampling options through a whole cluster."""

import openai
import pytest

from support.cluster import chat, local_cluster, question, tokens_of
from support.reference import assert_matches
from support.tiny import BLOCK_MB, picture
from triptych.protos.v1 import inference_pb2 as api

TURNS = [("user", [picture(3), "Go"])]


def test_a_repetition_penalty_is_transformers(cluster, reference):
    expected = reference.greedy(TURNS, 40, repetition_penalty=1.8)
    assert expected[1] != reference.greedy(TURNS, 40)[1]
    assert_matches(
        cluster.generate(chat(TURNS, max_tokens=40, repetition_penalty=1.8, logprobs=True)),
        expected,
    )


def test_stop_tokens_and_min_tokens_are_transformers(cluster, reference):
    plain = reference.greedy(TURNS, 12)[1]
    stopped = cluster.generate(chat(TURNS, stop_token_ids=[plain[2]]))
    assert tokens_of(stopped) == plain[: plain.index(plain[2]) + 1]
    assert stopped.choices[0].finish_reason == api.FINISH_REASON_STOP
    expected = reference.greedy(TURNS, 12, min_new_tokens=6, eos_token_id=[2, plain[2]])[1]
    assert (
        tokens_of(cluster.generate(chat(TURNS, stop_token_ids=[plain[2]], min_tokens=6)))
        == expected
    )


def test_openais_client_biases_a_token_and_min_tokens_outlasts_a_stop(cluster, reference):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Go"}], "max_tokens": 9}
    body |= {"logit_bias": {str(reference.tokenizer.convert_tokens_to_ids("x")): 100}}
    assert client.chat.completions.create(**body).choices[0].message.content == "x" * 9
    cut = client.chat.completions.create(**body, stop="x", extra_body={"min_tokens": 4})
    assert cut.choices[0].message.content == "x" * 4


@pytest.mark.parametrize("topology", ["epd", "e-p-d"])
def test_penalties_survive_preemption_and_the_hand_off(vision_model, cluster, topology):
    options = {"temperature": 1, "max_tokens": 100, "min_p": 0.05, "repetition_penalty": 1.1}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.7}
    requests = [question(f"Go {n}", seed=n, **options) for n in range(6)]
    with local_cluster(vision_model, topology, kv_cache_mb=16 * BLOCK_MB) as tight:
        responses = tight.together(requests)
        assert tight.gauge("preemptions")
    assert list(map(tokens_of, responses)) == [tokens_of(cluster.generate(r)) for r in requests]
