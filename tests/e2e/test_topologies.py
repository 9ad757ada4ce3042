"""Every topology gives transformers' answers, and the same bits however a request is run."""

import pytest

from support.cluster import chat, local_cluster, question, tokens_of
from support.reference import assert_matches
from support.tiny import BLOCK_MB, picture
from triptych.runners.interface.precision import Precision
from triptych.services.config.topology import Topology

CONVERSATIONS = [
    [("user", ["What is in it?"])],
    [("user", [picture(1), "Describe this picture."])],
    [("user", ["This", picture(2, 40, 90), "and", picture(3), picture(2, 40, 90)])],
    [("user", [picture(1), "What?"]), ("assistant", ["A rocket."]), ("user", [picture(4), "And?"])],
]
SEEDED = [
    chat(
        turns, temperature=0.9, top_p=0.95, seed=seed, max_tokens=70, ignore_eos=True, logprobs=True
    )
    for seed in range(2)
    for turns in CONVERSATIONS
]


@pytest.fixture(scope="module")
def undisturbed(vision_model):
    answers = []
    for request in SEEDED:
        with local_cluster(vision_model, "epd", prefill_tokens=2048) as cluster:
            answers.append(cluster.generate(request).choices)
    return answers


@pytest.mark.parametrize("topology", Topology)
def test_greedy_answers_are_transformers(vision_model, reference, topology):
    with local_cluster(vision_model, topology) as cluster:
        for turns in CONVERSATIONS:
            for low in (False, True):
                response = cluster.generate(chat(turns, low, logprobs=True, top_logprobs=3))
                assert_matches(response, reference.greedy(turns, 12, low))


@pytest.mark.parametrize("topology", Topology)
def test_logprobs_have_the_same_bits_batched_chunked_and_cached(
    vision_model, undisturbed, topology
):
    with local_cluster(vision_model, topology, prefill_tokens=23) as cluster:
        assert [response.choices for response in cluster.together(SEEDED)] == undisturbed
        for request, expected in zip(SEEDED, undisturbed, strict=True):
            response = cluster.generate(request)
            assert response.choices == expected
            assert response.usage.cached_tokens == (response.usage.prompt_tokens - 1) // 16 * 16


@pytest.mark.parametrize("topology", ["e-pd", "e-p-d"])
def test_preemption_changes_no_bit(vision_model, undisturbed, topology):
    tight = {"kv_cache_mb": 70 * BLOCK_MB, "encoder_cache_tokens": 80}
    long = [question(f"Story {n}", max_tokens=500, logprobs=True) for n in range(5)]
    with local_cluster(vision_model, topology, **tight) as cluster:
        alone = [cluster.generate(request).choices for request in long]
        answers = [response.choices for response in cluster.together(long + SEEDED)]
        assert cluster.gauge("preemptions") > 0
    assert answers == alone + undisturbed


def test_the_context_is_fitted_to_kv_memory(vision_model, caplog):
    with local_cluster(vision_model, kv_cache_mb=4 * BLOCK_MB) as cluster:
        usage = cluster.generate(question("hi", max_tokens=None)).usage
    assert usage.prompt_tokens + usage.completion_tokens == 64
    assert "The context length is 64, not 2048" in caplog.text


def test_each_role_loads_only_its_own_weights(cluster, reference):
    encoder, prefill, decode = (
        cluster.service(n).runner.tensor_names for n in ("encoder", "prefill", "decode")
    )
    everything = set(reference.model.state_dict())
    assert encoder == {name for name in everything if "vision_model" in name or "connector" in name}
    assert prefill == decode == everything - encoder


def test_a_request_that_ends_at_its_first_token_never_reaches_decode(cluster):
    response = cluster.generate(question(picture(5), max_tokens=1, cache_salt="one token"))
    assert len(tokens_of(response)) == 1
    assert [stage.name for stage in response.stages] == ["prepare", "read", "prefill", "encode"]


@pytest.mark.parametrize("precision", [Precision.INT8, Precision.BFLOAT16])
def test_narrow_precisions_keep_their_bits_too(vision_model, undisturbed, precision):
    with local_cluster(vision_model, "epd", precision=precision) as cluster:
        alone = [cluster.generate(request).choices for request in SEEDED]
    with local_cluster(vision_model, "e-p-d", precision=precision, prefill_tokens=23) as cluster:
        assert [response.choices for response in cluster.together(SEEDED)] == alone != undisturbed
