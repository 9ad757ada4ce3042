"""Real checkpoints against transformers. The slow tests use the whole photograph, on Ray."""

import os
import signal

import pytest
import torch
from PIL import Image

from support import tiny
from support.cluster import chat, eventually, local_cluster, question, tokens_of
from support.processes import SMOLVLM, SMOLVLM_VIDEO, served
from support.recordings import clip
from support.reference import Reference, assert_matches
from triptych import Client, video
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.registry import open_model
from triptych.services.bench.inputs import SAMPLE_PHOTO
from triptych.services.config.topology import Topology

TOKENS, DISTILGPT2 = 16, "distilbert/distilgpt2"
PHOTO = Image.open(SAMPLE_PHOTO).convert("RGB")
PHOTO.info.clear()  # transformers would ignore its colour profile.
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


@pytest.mark.parametrize(
    "topology", [pytest.param(t, marks=[] if t == "ep-d" else pytest.mark.slow) for t in Topology]
)
def test_smolvlm(check, topology):
    with local_cluster(SMOLVLM, topology) as cluster:
        check(cluster, CASES if topology == "e-p-d" else CASES[:3])


@pytest.mark.slow
@pytest.mark.parametrize("topology", Topology)
def test_smolvlm_on_ray(check, topology):
    with served(SMOLVLM, "--topology", topology, "--precision", "float32") as cluster:
        check(cluster, [*CASES[:3], ([("user", [PHOTO, "Describe this image."])], False)])


@pytest.mark.slow
def test_a_red_clip_and_a_blue_clip_get_their_own_answers():
    with local_cluster(SMOLVLM_VIDEO) as cluster, Client(cluster.address) as client:
        for colour in ("red", "blue"):
            file = clip([Image.new("RGB", (96, 64), colour)] * 12, kind="mp4", codec="libx264")
            reply = client.generate(
                [video(file), "What color is shown?"], temperature=0, max_tokens=24
            )
            assert colour in reply.choices[0].text.lower()
            assert (reply.usage.media_units, reply.usage.encoded_units) == (3, 1)


@pytest.mark.slow
def test_smolvlm2_on_a_video_gives_transformers_tokens():
    reference, frames = Reference(SMOLVLM_VIDEO), [PHOTO.rotate(20 * n) for n in range(2)]
    plan = open_model(SMOLVLM_VIDEO).processor.plan(
        MediaMetadata(Modality.VIDEO, *PHOTO.size, 2, 2), ProcessingOptions()
    )
    text = f"<|im_start|>User: {plan.text}What happens?<end_of_utterance>\nAssistant:"
    inputs = {"input_ids": reference.tokenizer(text, return_tensors="pt")["input_ids"]}
    inputs["pixel_values"] = reference.inputs([("user", frames)], low=True)["pixel_values"]
    with local_cluster(SMOLVLM_VIDEO, "e-p-d") as cluster, Client(cluster.address) as client:
        options = {"temperature": 0, "max_tokens": TOKENS, "logprobs": True}
        reply = client.generate([video(clip(frames, rate=1)), "What happens?"], **options)
    assert_matches(reply, reference.greedy_from(inputs, TOKENS))


def test_smollm():
    model, turns = "HuggingFaceTB/SmolLM2-135M-Instruct", [("user", ["Sums:\n\n12 + 30 = ? 🚀"])]
    with local_cluster(model) as cluster:
        response = cluster.generate(chat(turns, max_tokens=TOKENS, logprobs=True))
    assert_matches(response, Reference(model).greedy(turns, TOKENS))


def test_int8_embeddings_stay_close_to_float32():
    family = open_model(SMOLVLM)
    units = tiny.units(family.processor, PHOTO, low=True)
    [exact], [rough] = (
        EncoderRunner(family, open_cpu_kernels(2, precision)).encode(units)
        for precision in ("float32", "int8")
    )
    cosines = torch.cosine_similarity(exact, rough)
    assert 0.998 < cosines.mean() < 0.99999
    assert cosines.min() > 0.99


@pytest.mark.slow
def test_killing_each_role_leaves_a_seeded_answer_unchanged():
    def request(salt):
        """The salt keeps each run from finding an earlier one's work."""
        parts = SAMPLE_PHOTO.read_bytes(), "Describe this picture in detail. " * 60
        return question(*parts, low=True, temperature=1, seed=7, max_tokens=200, cache_salt=salt)

    moments = {  # The role to kill, and the role and gauge that say when.
        "encoder": ("encoder", "units_pending"),
        "store": ("encoder", "units_pending"),
        "prefill": ("prefill", "prefill_tokens_queued"),
        "decode": ("decode", "requests_decoding"),
    }
    with served(SMOLVLM, "--topology", "e-p-d") as cluster:

        def by_role():
            return {r.role: r for r in cluster.status().replicas if r.state == "ready"}

        expected = cluster.generate(request("")).choices
        for role, (watched, gauge) in moments.items():
            eventually(lambda: len(by_role()) == 5)
            victim, call = by_role()[role].pid, cluster.generate.future(request(role))
            eventually(lambda: by_role()[watched].gauges[gauge] > 16 * (watched == "prefill"))  # noqa: B023
            os.kill(victim, signal.SIGKILL)
            assert not call.done()
            assert call.result().choices == expected
            eventually(lambda: by_role().get(role) and by_role()[role].pid != victim)  # noqa: B023
        cluster.assert_idle()


def test_distilgpt2_in_the_transformers_tier():
    text = "The lighthouse keeper climbed the stairs every evening, and from the top he saw " * 3
    request = api.GenerateRequest(prompt=api.Prompt(text=text))
    request.sampling.MergeFrom(
        api.Sampling(temperature=0, max_tokens=TOKENS, logprobs=True, top_logprobs=2)
    )
    with local_cluster(DISTILGPT2, "e-p-d", prefill_tokens=20) as cluster:
        response = cluster.generate(request)
    reference = Reference(Checkpoint.open(DISTILGPT2).folder)
    assert_matches(
        response, reference.greedy_from(reference.tokenizer(text, return_tensors="pt"), TOKENS)
    )
