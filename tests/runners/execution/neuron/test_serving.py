"""The Neuron runners behind gRPC, held to the CPU's. The SDK is a double, unless on hardware."""

import grpc
import pytest

from support import nxd
from support.cluster import local_cluster, question, tokens_of
from support.hardware import ON_NEURON
from support.tiny import picture
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.backends.neuron import sdk
from triptych.services.config.schema import ConfigError

NEURON, SMALL = {"device": "neuron"}, {"max_sequences": 3, "context_length": 400}


@pytest.fixture(autouse=True)
def log(monkeypatch, tmp_path):
    if not ON_NEURON:
        monkeypatch.setattr(sdk, "cache_home", lambda: tmp_path)
        return nxd.install(monkeypatch)


def answers(folder, pools, requests):
    with local_cluster(folder, pools=pools, **SMALL) as cluster:
        return list(map(tokens_of, cluster.together(requests)))


def of_length(tokens, **options):
    request = question(**options)
    return api.GenerateRequest(
        prompt={"token_ids": range(50, 50 + tokens)}, sampling=request.sampling
    )


def test_more_requests_than_slots_in_each_bucket_and_with_host_sampling(text_model, log):
    requests = [of_length(n, max_tokens=3 + n % 7) for n in (2, 127, 128, 129, 256, 280)]
    requests += [
        of_length(9, temperature=1, top_k=5, seed=1),
        of_length(9, repetition_penalty=2, logprobs=True),
        of_length(9, ignore_eos=False),
    ]
    requests[-1].constraint.regex = "[a-c]{5}"
    assert answers(text_model, {"lm": NEURON}, requests) == answers(
        text_model, {"lm": {}}, requests
    )
    assert ON_NEURON or set(log) == {"compile", 128, 256, 400}


def test_it_compiles_once_and_samples_on_the_device(text_model, log):
    pools = {"lm": NEURON | {"replicas": 2}}
    sampled = answers(text_model, pools, [of_length(9, temperature=5, top_k=50)] * 2)
    assert sampled[0] != sampled[1]
    assert ON_NEURON or (log.count("compile"), log.count("sampled")) == (1, 24)


@pytest.mark.parametrize(
    ("name", "pools"),
    [
        ("qwen3_vl", {"encoder": {}, "lm": NEURON}),
        ("mllama", {"lm": NEURON | {"with_encoder": True}}),
        ("idefics3", {"encoder": NEURON, "lm": {}}),
        ("llava_next", {"encoder": NEURON, "lm": {}}),
    ],
)
def test_pictures(family_model, name, pools):
    folder, requests = family_model(name)[0], [question("A red rocket.", max_tokens=9)]
    for seed, size in enumerate([(40, 20), (20, 55), (30, 9)]):
        requests.append(question("See", picture(seed, *size), "What?", max_tokens=4 + seed))
    expected = answers(folder, {"encoder": {}, "lm": {}}, requests)
    assert answers(folder, pools, requests) == expected


def test_a_request_that_the_sdk_cannot_take_fails_alone(text_model):
    with local_cluster(text_model, pools={"lm": NEURON}, **SMALL) as cluster:
        error = cluster.generate.future(of_length(1)).exception()
        assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert "at least two tokens" in error.details()
        assert len(tokens_of(cluster.generate(of_length(2)))) == 12


@pytest.mark.parametrize(
    ("name", "pools", "cause"),
    [
        ("llama", {"prefill": NEURON, "decode": NEURON}, "KV"),
        ("idefics3", {"encoder": {}, "lm": NEURON}, "has no idefics3"),
        ("qwen3_vl", {"encoder": NEURON, "lm": NEURON}, "units of one shape"),
        ("mllama", {"encoder": {}, "lm": NEURON}, "takes pixels"),
    ],
)
def test_what_the_sdk_cannot_do_is_refused_at_start(family_model, name, pools, cause):
    with pytest.raises(ConfigError, match=cause):
        answers(family_model(name)[0], pools, [])
