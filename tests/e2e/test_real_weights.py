"""Real checkpoints against transformers. The slow tests use the whole photograph, on Ray."""

import pytest
import torch
from PIL import Image

from support.cluster import chat, local_cluster, tokens_of
from support.processes import SMOLVLM, served
from support.reference import Reference, assert_matches
from triptych.runners.encoder import EncoderRunner
from triptych.runners.kernels.choice import open_kernels
from triptych.runners.models import open_model
from triptych.services.bench.inputs import SAMPLE_PHOTO
from triptych.services.topology import Topology

TOKENS = 16
PHOTO = Image.open(SAMPLE_PHOTO).convert("RGB")
STRIP = PHOTO.crop((0, 250, 640, 400))  # One row of tiles, a third of the photograph's cost.
TURNS = [("user", [PHOTO, "What is this?"]), ("assistant", ["A rocket."]), ("user", ["Where?"])]
CASES = [
    ([("user", ["Count to ten:\n\n1, 2"])], False),
    ([("user", ["Compare", PHOTO, "with", STRIP])], True),
    (TURNS, True),
    ([("user", [STRIP, "Describe this image."])], False),
]
SEEDED = [
    chat(TURNS, True, temperature=1, seed=n, logprobs=True, ignore_eos=True) for n in range(3)
]


@pytest.fixture(scope="module")
def check():
    reference, expected, sampled = Reference(SMOLVLM), {}, []

    def check(cluster, cases):
        for turns, low in cases:
            if (key := repr(turns)) not in expected:
                expected[key] = reference.greedy(turns, TOKENS, low)
            request = chat(turns, low, max_tokens=TOKENS, logprobs=True, top_logprobs=2)
            assert_matches(cluster.generate(request), expected[key])
        if not sampled:
            sampled.extend(cluster.generate(request) for request in SEEDED)
        assert [r.choices for r in cluster.together(SEEDED)] == [r.choices for r in sampled]
        assert tokens_of(sampled[0]) != tokens_of(sampled[1])

    return check


@pytest.mark.parametrize("topology", Topology)
def test_smolvlm(check, topology):
    with local_cluster(SMOLVLM, topology) as cluster:
        check(cluster, CASES if topology == "e-p-d" else CASES[:3])


@pytest.mark.slow
@pytest.mark.parametrize("topology", Topology)
def test_smolvlm_on_ray(check, topology):
    with served(SMOLVLM, "--topology", topology, "--precision", "float32") as cluster:
        check(cluster, [*CASES[:3], ([("user", [PHOTO, "Describe this image."])], False)])


def test_smollm():
    model, turns = "HuggingFaceTB/SmolLM2-135M-Instruct", [("user", ["Sums:\n\n12 + 30 = ? 🚀"])]
    with local_cluster(model) as cluster:
        response = cluster.generate(chat(turns, max_tokens=TOKENS, logprobs=True))
    assert_matches(response, Reference(model).greedy(turns, TOKENS))


def test_int8_embeddings_stay_close_to_float32():
    family = open_model(SMOLVLM)
    units = family.vision.cut(PHOTO, (0, 0))
    [exact], [rough] = (
        EncoderRunner(family, open_kernels(2, precision)).encode(units)
        for precision in ("float32", "int8")
    )
    cosines = torch.cosine_similarity(exact, rough)
    assert 0.998 < cosines.mean() < 0.99999
    assert cosines.min() > 0.99
