"""Packed checkpoints, held to transformers on their dequantised weights."""

import functools

import pytest

from support import packing, tiny
from support.adapters import write_adapter
from support.cluster import chat, local_cluster
from support.reference import Reference, assert_matches
from triptych.runners.backends.neuron.support import check_support
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.interface.errors import SetupError
from triptych.runners.layers.decoder import DecoderWeights
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.loading import quantized_weight
from triptych.runners.loading.quantized_weight import QuantizedWeight
from triptych.runners.loading.shard import Shard
from triptych.runners.models.registry import open_model

TURNS = [("user", ["What is in it? 12 red rockets. " * 3])]
QUICK = ["int4", "int4 reordered", "int8", "fp8", "dynamic"]  # The others reach the same kernels.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Half of its inner width ends within a word, a group and a block."""
    return tiny.write_text_model(tmp_path_factory.mktemp("plain"), "Qwen2", intermediate_size=104)


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    return functools.cache(lambda form: packing.write(source, tmp_path_factory.mktemp("f"), form))


def check(packed, reference, degree=1, adapter=None):
    request = chat(TURNS, logprobs=True, top_logprobs=3, min_tokens=12)
    request.model, adapters = ("a", {"a": str(adapter)}) if adapter else ("", {})
    pools = {"lm": {"tensor_parallel": degree}}
    pools |= {"encoder": {}} if reference.sees else {}
    with local_cluster(packed, pools=pools, adapters=adapters) as cluster:
        response = cluster.generate(request)
    assert_matches(response, reference.greedy(TURNS, 12, min_new_tokens=12))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def loader(folder):
    return WeightLoader(open_model(str(folder)), EagerKernels(1))


@pytest.mark.parametrize(
    ("form", "degree"),
    [(form, 1) if form in QUICK else slow(form, 1) for form in packing.FORMS]
    + [slow(form, 2) for form in (*packing.LAYOUTS, "dynamic", "modelopt")],
)
def test_answers(written, form, degree):
    packed, plain = written(form)
    check(packed, Reference(plain), degree)


@pytest.mark.parametrize(
    ("name", "kernels"), [("qwen3_moe", ""), ("qwen3_5", ""), ("qwen3_5", "torch")]
)
def test_experts_and_delta_layers(family_model, tmp_path, monkeypatch, name, kernels):
    if kernels:
        monkeypatch.setenv("TRIPTYCH_KERNELS", kernels)
    packed, plain = packing.write(family_model(name)[0], tmp_path, "fp8")
    check(packed, Reference(plain))


def test_an_adapter_follows_modules_that_are_packed_unlike(written, tmp_path):
    packed, plain = written("dynamic")
    check(packed, write_adapter(Reference(plain), tmp_path, "all-linear"), adapter=tmp_path)


@pytest.mark.parametrize("form", packing.FORMS)
def test_a_shard_stays_packed_and_has_its_own_values(written, form):
    packed, plain = (loader(folder).at("model.layers.1.mlp") for folder in written(form))
    assert packed.is_packed("up_proj") and not plain.is_packed("up_proj")
    for shard in (Shard(rank, 3) for rank in range(3)):
        up, down = shard.column_parallel(104, 48), shard.row_parallel(48, 104)
        for modules in ({"down_proj": down}, {"gate_proj": up, "up_proj": up}):
            weight = packed.projection(modules).weight
            assert isinstance(weight, QuantizedWeight)
            assert weight.dense().equal(plain.projection(modules).weight)


@pytest.mark.parametrize("form", packing.FORMS)
def test_the_config_and_the_headers_describe_the_tensors(written, form):
    family, plain = (open_model(str(folder)) for folder in written(form))
    assert family.linear_shapes() == plain.linear_shapes()
    weights = WeightLoader(family, EagerKernels(1))
    for module in family.linear_shapes():
        assert bool(family.quantization.bits_for(module)) == weights.is_packed(module), module
    with pytest.raises(SetupError, match="quantised"):
        check_support(family, "bfloat16", lm=True, encoder=False)


@pytest.mark.parametrize(("name", "form"), [("qwen3_5", "fp8"), ("qwen2", "dynamic")])
def test_no_weight_is_widened_at_load(family_model, source, tmp_path, monkeypatch, name, form):
    folder = source if name == "qwen2" else family_model(name)[0]
    family = open_model(str(packing.write(folder, tmp_path, form)[0]))
    monkeypatch.setattr(QuantizedWeight, "dense", lambda _: pytest.fail("a weight was widened"))
    DecoderWeights(family, WeightLoader(family, EagerKernels(1)))


def test_an_expert_whose_halves_are_packed_unlike_is_widened_with_a_warning(tmp_path, caplog):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    folder = tiny.write_text_model(tmp_path / "source", "Qwen3Moe", **sizes)
    packed, plain = packing.write(folder, tmp_path, "dynamic")
    quantized_weight._warn_of_widening.cache_clear()
    check(packed, Reference(plain))
    assert caplog.text.count("Packed weights of (16, 48) are widened") == 1
