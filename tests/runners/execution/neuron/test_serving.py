"""The Neuron runners behind gRPC, held to the CPU's. The SDK is a double, unless on hardware."""

import grpc
import pytest

from support import neuron_cases, nxd, tiny
from support.cluster import local_cluster, question, tokens_of
from support.hardware import ON_NEURON
from support.neuron_cases import CASES, NEURON, SMALL, TEXT_ONLY, WINDOW, YARN, answers, of_length
from triptych.protos.v1.inference_pb2 import EncodeRequest
from triptych.runners.backends.neuron import sdk
from triptych.runners.execution.neuron.lm_runner import NeuronRunner
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.models.registry import open_model
from triptych.services.config.validation import ConfigError

TWO_SLOTS = RunnerConfig(2, None, 400, None, int)
NUCLEUS = {"temperature": 1, "top_p": 0.5}
only_on_the_double = pytest.mark.skipif(ON_NEURON, reason="it changes what the SDK reports")


@pytest.fixture(autouse=True)
def log(monkeypatch, tmp_path):
    if not ON_NEURON:
        monkeypatch.setattr(sdk, "cache_home", lambda: tmp_path)
        return nxd.install(monkeypatch)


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


def test_it_compiles_once_and_samples_on_the_device_what_that_samples_rightly(text_model, log):
    requests = [of_length(9, temperature=5, top_k=50)] * 2
    requests += [of_length(9, top_k=50, **own) for own in ({"temperature": 1e4}, NUCLEUS)]
    sampled = answers(text_model, {"lm": NEURON | {"replicas": 2}}, requests)
    assert sampled[0] != sampled[1]
    assert ON_NEURON or (log.count("compile"), log.count("sampled")) == (1, 24)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_model_gives_the_tokens_of_the_cpu(name, tmp_path):
    folder, requests = neuron_cases.write(name, tmp_path / name), neuron_cases.requests_for(name)
    on_cpu = {"lm": {}} if name in TEXT_ONLY else {"encoder": {}, "lm": {}}
    expected, given = (answers(folder, pools, requests) for pools in (on_cpu, CASES[name][1]))
    assert given == expected


def test_mllama_refuses_pictures_and_goes_on_with_text(tmp_path):
    folder = neuron_cases.write("mllama", tmp_path / "mllama")
    with local_cluster(folder, pools=CASES["mllama"][1], **SMALL) as cluster:
        request = question("See", tiny.picture(0, 20, 55))
        picture = request.messages[0].content[1]
        for call in (
            cluster.generate.future(request),
            cluster.inference.Encode.future(EncodeRequest(content=[picture])),
        ):
            error = call.exception()
            assert error and "mllama takes no pictures" in error.details()
            assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert len(tokens_of(cluster.generate(of_length(2)))) == 12


@only_on_the_double
def test_qwen3_vl_is_refused_on_an_sdk_that_fails_its_requests(family_model, monkeypatch):
    nxd.install(monkeypatch, "0.8.0", "inf2")
    with pytest.raises(SetupError, match=r"qwen3_vl fails on NxD Inference 0\.8"):
        NeuronRunner(open_model(str(family_model("qwen3_vl")[0])), "float32", TWO_SLOTS, 1)


def test_the_context_ends_with_a_sliding_window(tmp_path, caplog):
    folder = neuron_cases.write("mistral", tmp_path / "mistral")
    with local_cluster(folder, pools={"lm": NEURON}, **SMALL) as cluster:
        assert f"sliding window: {WINDOW} tokens, not 400" in caplog.text
        assert len(tokens_of(cluster.generate(of_length(WINDOW - 2, max_tokens=2)))) == 2
        error = cluster.generate.future(of_length(WINDOW - 2, max_tokens=3)).exception()
        assert f"context length of {WINDOW}" in error.details()


@only_on_the_double
def test_another_sdk_or_chip_gets_a_warning_and_its_own_compilation(
    text_model, monkeypatch, caplog
):
    for version, platform, warning in [
        ("0.9.0", "trn2", None),
        ("0.10.0", "trn2", "(Neuron SDK 2.29), and this node has 0.10.0"),
        ("0.9.0", "inf2", "only on trn2 and trn3, and this node is inf2"),
    ]:
        caplog.clear()
        log = nxd.install(monkeypatch, version, platform)
        answers(text_model, {"lm": NEURON}, [])
        warnings = [r.getMessage() for r in caplog.records if r.name == sdk.__name__]
        assert [warning in text for text in warnings] == [True] * bool(warning)
        assert log == ["compile"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"rope_parameters": YARN}, "type 'yarn'"), ({"attention_bias": True}, "attention_bias")],
)
def test_a_setting_that_the_sdk_would_ignore_is_refused_at_start(tmp_path, changes, cause):
    folder = tiny.write_text_model(tmp_path / "model", "Qwen3", **changes)
    with pytest.raises(ConfigError, match=f"cannot compute a qwen3 with .*{cause}"):
        answers(folder, {"lm": NEURON}, [])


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
