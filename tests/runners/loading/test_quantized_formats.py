"""Packed checkpoints, held to transformers on their dequantised weights."""

import pytest

from support import packing, tiny
from support.cluster import chat, local_cluster
from support.reference import Reference, assert_matches
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.loading.quantized_weight import QuantizedWeight
from triptych.runners.loading.shard import Shard
from triptych.runners.models.registry import open_model

TURNS = [("user", ["What is in it? 12 red rockets. " * 3])]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Half of its inner width ends within a word, a group and a block."""
    return tiny.write_text_model(tmp_path_factory.mktemp("plain"), "Qwen2", intermediate_size=104)


def check(packed, plain, degree=1):
    with local_cluster(packed, pools={"lm": {"tensor_parallel": degree}}) as cluster:
        response = cluster.generate(chat(TURNS, logprobs=True, top_logprobs=3, min_tokens=12))
    assert_matches(response, Reference(plain).greedy(TURNS, 12, min_new_tokens=12))


@pytest.mark.parametrize("degree", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", packing.FORMS)
def test_answers(source, tmp_path, form, degree):
    check(*packing.write(source, tmp_path, form), degree)


def test_experts(family_model, tmp_path):
    check(*packing.write(family_model("qwen3_moe")[0], tmp_path, "fp8"))


@pytest.mark.parametrize("form", packing.FORMS)
def test_a_shard_stays_packed_and_has_its_own_values(source, tmp_path, form):
    packed, plain = (
        WeightLoader(open_model(str(folder)), EagerKernels(1)).at("model.layers.1.mlp")
        for folder in packing.write(source, tmp_path, form)
    )
    for shard in (Shard(rank, 3) for rank in range(3)):
        up, down = shard.column_parallel(104, 48), shard.row_parallel(48, 104)
        for modules in ({"down_proj": down}, {"gate_proj": up, "up_proj": up}):
            weight = packed.projection(modules).weight
            assert isinstance(weight, QuantizedWeight)
            assert weight.dense().equal(plain.projection(modules).weight)
