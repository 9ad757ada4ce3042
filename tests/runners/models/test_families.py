"""Every generating family, held to transformers on every path that a request can take."""

import numpy as np
import pytest
import torch

from support import tiny
from support.adapters import write_adapter
from support.cluster import chat, local_cluster
from support.families import FAMILIES, SEEING
from support.reference import assert_matches
from support.tiny import picture
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.models.registry import open_model

TOKENS, TEXT = 40, "What is in it? 12 red rockets. " * 3
CONVERSATIONS = [
    [("user", [picture(1), TEXT])],
    [("user", [TEXT])],
    [
        ("user", ["See", picture(2, 30, 90), picture(3, 9, 9), "and", picture(2, 30, 90)]),
        ("assistant", ["A red rocket."]),
        ("user", [picture(4, 200, 17), TEXT]),
    ],
    [("user", [picture(5), TEXT])],
]


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, family_model):
    """The folder, and requests with their expected answers."""
    folder, reference = family_model(request.param)
    chats = [
        [
            (role, [p for p in parts if reference.sees or isinstance(p, str)])
            for role, parts in turns
        ]
        for turns in CONVERSATIONS
    ]
    options = {"max_tokens": TOKENS, "min_tokens": TOKENS, "logprobs": True, "top_logprobs": 3}
    expected = [reference.greedy(turns, TOKENS, min_new_tokens=TOKENS) for turns in chats]
    assert not reference.sees or expected[0][1] != expected[3][1], "the picture must matter"
    return folder, [chat(turns, **options) for turns in chats], expected


def check(cluster, case, copies=1):
    _, requests, expected = case
    responses = cluster.together(requests * copies)
    for response, answer in zip(responses, expected * copies, strict=True):
        assert_matches(response, answer, tolerance=5e-3)
    return responses


def test_colocated_in_one_batch_and_then_from_a_warm_prefix(case):
    with local_cluster(case[0], "epd") as cluster:
        cold, warm = check(cluster, case), check(cluster, case)
        assert {r.kernels for r in cluster.status().replicas if r.parts} != {"torch"}
    for first, second in zip(cold, warm, strict=True):
        assert second.usage.cached_tokens >= second.usage.prompt_tokens - 16
        assert first.choices == second.choices


@pytest.mark.slow
def test_disaggregated_in_small_chunks_and_across_a_lost_replica(case):
    pools = {"prefill": {}, "decode": {"replicas": 2}}
    pools |= {"encoder": {}} if open_model(str(case[0])).processor else {}
    with local_cluster(case[0], pools=pools, prefill_tokens=7, encoder_cache_tokens=10) as cluster:
        with cluster.losing_a_decoder(after=20):
            resumed = check(cluster, case)
        assert [r.choices for r in check(cluster, case)] == [r.choices for r in resumed]


def test_preempted(case):
    with local_cluster(case[0]) as cluster, cluster.preempting(every=9):
        check(cluster, case)


@pytest.mark.parametrize("case", ["qwen3_vl_moe", "qwen3_5", "mllama", "qwen2_5_vl"], indirect=True)
def test_the_torch_path(case, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_KERNELS", "torch")
    with local_cluster(case[0], "e-p-d") as cluster:
        check(cluster, case)


@pytest.mark.parametrize("name", SEEING[1:])
def test_an_adapter_on_every_linear_module_matches_peft(family_model, name, tmp_path):
    folder, reference = family_model(name)
    linear = [n for n, m in reference.model.named_modules() if isinstance(m, torch.nn.Linear)]
    targets = "|".join(n for n in linear if not n.endswith("mlp.gate"))
    expected = write_adapter(reference, tmp_path, targets, lora_alpha=1).greedy(
        CONVERSATIONS[0], 12
    )
    request = chat(CONVERSATIONS[0], logprobs=True)
    request.model = "all"
    with local_cluster(folder, adapters={"all": str(tmp_path)}) as cluster:
        assert_matches(cluster.generate(request), expected, tolerance=5e-3)


SIZES = [(1, 1), (22, 3), (3, 22), (24, 24), (199, 1), (1, 199), (144, 97)]
SIZES += [tuple(size) for size in np.random.default_rng(0).integers(2, 160, (60, 2)).tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEING)
def test_tokens_and_first_logits_are_the_processors_at_any_size(family_model, name):
    folder, reference = family_model(name)
    chats = [[("user", [picture(0, *size), "?"])] for size in SIZES]
    with local_cluster(folder, "epd") as cluster:
        responses = cluster.together(chat(turns, max_tokens=1, logprobs=True) for turns in chats)
        for turns, response in zip(chats, responses, strict=True):
            assert_matches(response, reference.greedy(turns, 1), tolerance=5e-3)
        for size in ((60_000, 1), (2, 60_000)):
            for low in (False, True):
                assert cluster.generate(chat([("user", [picture(0, *size)])], low)).media[0].tokens


@pytest.mark.parametrize("name", SEEING)
def test_a_unit_has_the_same_embedding_in_any_batch(family_model, name):
    family = open_model(str(family_model(name)[0]))
    units = [
        unit for size in SIZES[2:8] for unit in tiny.units(family.processor, picture(0, *size))
    ]
    runner = EncoderRunner(family, open_cpu_kernels(2, "float32"))
    for unit, batched in zip(units, runner.encode(units), strict=True):
        torch.testing.assert_close(runner.encode([unit])[0], batched, atol=0, rtol=0)
