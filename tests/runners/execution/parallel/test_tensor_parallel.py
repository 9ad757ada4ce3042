"""Tensor parallelism over gloo, with a process for each further rank."""

import psutil
import pytest

from support.adapters import write_adapter
from support.cluster import chat, eventually, local_cluster, question, tokens_of
from support.processes import SMOLVLM, is_alive, served
from support.reference import Reference, assert_matches
from support.tiny import picture
from triptych.services.config.validation import ConfigError

CHATS = [[("user", [picture(1), "What is in it? " * 4])], [("user", ["A red rocket."])]]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("idefics3", 2, 1),
        slow("idefics3", 4, 2),  # Two ranks share each KV head.
        slow("qwen3_vl_moe", 1, 2),
        slow("qwen3_5", 2, 2),
        slow("mllama", 2, 2),
    ],
)
def test_stages_of_any_degree_match_transformers(family_model, name, prefill, decode):
    (folder, reference), before = family_model(name), set(psutil.Process().children())
    pools = {"prefill": {"tensor_parallel": prefill}, "decode": {"tensor_parallel": decode}}
    with local_cluster(folder, pools=pools | {"encoder": {}}) as cluster:
        ranks = [p for p in set(psutil.Process().children()) - before if "ranks" in p.cmdline()[-1]]
        responses = cluster.together(chat(turns, logprobs=True, min_tokens=12) for turns in CHATS)
    for turns, response in zip(CHATS, responses, strict=True):
        assert_matches(response, reference.greedy(turns, 12, min_new_tokens=12), tolerance=5e-3)
    assert len(ranks) == prefill + decode - 2
    eventually(lambda: not any(map(is_alive, ranks)))


@pytest.mark.slow
def test_an_adapter_is_sharded_with_its_modules(family_model, tmp_path):
    folder, reference = family_model("llama")
    expected = write_adapter(reference, tmp_path, "all-linear").greedy(CHATS[1], 12)
    request, pools = chat(CHATS[1], logprobs=True), {"lm": {"tensor_parallel": 2}}
    request.model = "all"
    with local_cluster(folder, pools=pools, adapters={"all": str(tmp_path)}) as cluster:
        assert_matches(cluster.generate(request), expected, tolerance=5e-3)


@pytest.mark.slow
def test_smolvlm_over_three_ranks_on_ray():
    parts = [picture(0), "Describe this picture."]
    with served(SMOLVLM, "--tensor-parallel", 3) as cluster:
        tokens = tokens_of(cluster.generate(question(*parts, low=True, ignore_eos=False)))
    assert tokens == Reference(SMOLVLM).greedy([("user", parts)], 12, low=True)[1]


def test_a_degree_that_does_not_fit_is_refused(text_model):
    pools = {"lm": {"tensor_parallel": 3}}
    with (
        pytest.raises(ConfigError, match="does not fit 4 heads"),
        local_cluster(text_model, pools=pools),
    ):
        pass
