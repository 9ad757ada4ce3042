"""A model with full attention, a sliding window and recurrent state, through the real cluster."""

import json
import shutil

import pytest
import torch

from support.cluster import local_cluster, question, tokens_of
from support.drafts import UnreliableDrafter
from support.reference import Reference, assert_matches
from support.tiny import picture
from triptych.runners.execution import speculation
from triptych.runners.interface.request import DraftCosts
from triptych.services.lm.speculation import speculator

WINDOW = 20
ANSWER = 40
PARTS = [picture(1, 16, 16), "What is in this picture, and what is around it? " * 4]
ASKED = question(*PARTS, max_tokens=ANSWER, logprobs=True)


@pytest.fixture(scope="module")
def hybrid(family_model, tmp_path_factory):
    """Qwen3.5 with a window in its first attention layer, and the answer that transformers gives
    when that layer's mask is replaced."""
    source, unwindowed = family_model("qwen3_5")
    folder = shutil.copytree(source, tmp_path_factory.mktemp("hybrid") / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["layer_types"][1] = "sliding_attention"
    config["text_config"]["sliding_window"] = WINDOW
    (folder / "config.json").write_text(json.dumps(config))

    keys = 0

    def mask(_, arguments, options):
        nonlocal keys
        queries = options["hidden_states"].shape[1]
        keys += queries
        back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        seen = (back >= 0) & (back < WINDOW)
        return arguments, options | {"attention_mask": torch.where(seen, 0, -torch.inf)[None, None]}

    reference = Reference(source)
    layer = reference.model.model.language_model.layers[1]
    layer.self_attn.register_forward_pre_hook(mask, with_kwargs=True)
    expected = reference.greedy([("user", PARTS)], ANSWER, eos_token_id=None)
    assert expected[1] != unwindowed.greedy([("user", PARTS)], ANSWER, eos_token_id=None)[1]
    return folder, expected


def test_a_prefix_is_reused_and_a_preempted_answer_resumes(hybrid):
    folder, expected = hybrid
    with local_cluster(folder, prefill_tokens=24, speculate="off") as cluster:
        caches = cluster.service("lm").runner.kv_cache
        assert caches.has_full_layers and caches.window and caches.recurrent
        cold = cluster.generate(ASKED)
        warm = cluster.generate(ASKED)
        with cluster.preempting(every=7):
            preempted = cluster.generate(ASKED)
    for response in (cold, warm, preempted):
        assert_matches(response, expected)
    assert cold.usage.cached_tokens == 0
    assert warm.usage.cached_tokens == (expected[0] - 1) // 16 * 16 > 3 * WINDOW


def test_a_hand_off_moves_every_kind_and_wrong_drafts_are_undone(hybrid, monkeypatch):
    folder, expected = hybrid
    length, tokens, _ = expected
    drafter = UnreliableDrafter(lambda sequence: tokens[len(sequence.tokens) - length :])
    monkeypatch.setattr(speculator, "drafters_for", lambda _: [drafter])
    monkeypatch.setattr(speculation, "measure_draft_costs", lambda *_: DraftCosts(0.005))
    with local_cluster(folder, "e-p-d", prefill_tokens=24) as cluster:
        responses = [cluster.generate(ASKED) for _ in range(3)]  # Later, decode has the prefix.
        assert not cluster.metric("resumes_total")
    assert [tokens_of(response) for response in responses] == [tokens] * 3
    assert sum(response.usage.accepted_draft_tokens for response in responses)
    assert sum(response.usage.rejected_draft_tokens for response in responses)
