"""Models written from their publishers' configs, held to transformers through separate encoder,
prefill and decode. Every prompt is longer than any window."""

from importlib.util import find_spec

import pytest
import torch
from transformers.video_utils import VideoMetadata

from support.adapters import write_adapter
from support.architectures import ARCHITECTURES, NATIVE, TIER
from support.cluster import chat, local_cluster
from support.reference import assert_matches
from support.tiny import BLOCK_MB, picture, plan, sound
from triptych.runners.interface.media import MediaMetadata, Modality, ProcessingOptions
from triptych.runners.models.registry import open_model

TOKENS, TEXT = 20, "What is in it? 12 red rockets. " * 4
QUICK = {*NATIVE, *TIER, "gpt_oss", "deepseek_v3"} - {"paddleocr_vl"}
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in ARCHITECTURES
]


def conversations(reference):
    def files(seed, *size):
        return [picture(seed, *size)] * reference.sees + [
            sound(seed, seed * 0.37)
        ] * reference.hears

    return [
        [("user", [*files(1, 100, 60), TEXT])],
        [("user", [TEXT])],
        [
            ("user", ["See", *files(2, 40, 190), *files(3, 33, 33), "and"]),
            ("assistant", ["A red rocket."]),
            ("user", [*files(1, 100, 60), TEXT]),
        ],
    ]


def checker(reference):
    chats = conversations(reference)
    expected = [reference.greedy(turns, TOKENS, min_new_tokens=TOKENS) for turns in chats]
    options = {"max_tokens": TOKENS, "min_tokens": TOKENS, "logprobs": True, "top_logprobs": 3}

    def check(cluster):
        responses = cluster.together(chat(turns, **options) for turns in chats)
        for response, answer in zip(responses, expected, strict=True):
            assert_matches(response, answer)
        return responses

    return check


@pytest.mark.parametrize("name", NAMES)
def test_in_small_chunks_across_a_lost_replica_and_from_a_warm_prefix(architecture, name):
    if name == "llama4" and not find_spec("torchvision"):
        pytest.skip("its processor needs torchvision")
    folder, reference = architecture(name)
    check, pools = checker(reference), {"prefill": {}, "decode": {"replicas": 2}}
    pools |= {"encoder": {}} if reference.sees or reference.hears else {}
    with local_cluster(folder, pools=pools, prefill_tokens=21) as cluster:
        assert cluster.status().tier == ("native" if name in NATIVE else "transformers")
        with cluster.losing_a_decoder(after=10):
            check(cluster)
        for response in check(cluster):
            assert response.usage.cached_tokens >= response.usage.prompt_tokens - 16


@pytest.mark.parametrize("name", ["gemma4 with experts", "gpt_oss"])
def test_the_torch_path_with_preemptions(architecture, name, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_KERNELS", "torch")
    folder, reference = architecture(name)
    with local_cluster(folder, "epd") as cluster, cluster.preempting(every=11):
        checker(reference)(cluster)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gemma4 with experts", "gemma4 with shared KV", "qwen3_5_moe", "mistral with a window"]
)
def test_two_ranks_hand_off_to_one(architecture, name):
    folder, reference = architecture(name)
    pools = {"prefill": {"tensor_parallel": 2, "with_encoder": reference.sees}, "decode": {}}
    with local_cluster(folder, pools=pools) as cluster:
        checker(reference)(cluster)


def test_a_window_lets_a_prompt_outgrow_the_memory_for_its_kv(architecture):
    folder, reference = architecture("mistral with a window")
    turns = [("user", [TEXT * 12])]
    with local_cluster(
        folder, "e-p-d", kv_cache_mb=16 * BLOCK_MB, prefill_tokens=32, max_sequences=2
    ) as cluster:
        response = cluster.generate(chat(turns, logprobs=True))
        [transfer] = cluster.replica("decode").status().transfers
    assert_matches(response, reference.greedy(turns, 12))
    assert response.usage.prompt_tokens > 2 * 16 * 16 and transfer.bytes <= 3 * BLOCK_MB * 2**20


@pytest.mark.parametrize("name", ["gemma4 with experts", "mistral3", "qwen2_vl"])
def test_a_pictures_tokens_are_the_processors_at_any_size(architecture, name):
    folder, reference = architecture(name)
    processor, placeholder = (
        open_model(str(folder)).processor,
        reference.model.config.image_token_id,
    )
    for size in ((28, 28), (29, 600), (900, 7), (141, 140), (333, 517), (64, 48)):
        tokens = reference.inputs([("user", [picture(0, *size)])])["input_ids"]
        assert plan(processor, picture(0, *size)).tokens == (tokens == placeholder).sum(), size


def test_gemma_4_takes_a_video_as_timed_frames(architecture):
    folder, reference = architecture("gemma4 with experts")
    processor, options = open_model(str(folder)).processor, ProcessingOptions(num_frames=4)
    planned = processor.plan(MediaMetadata(Modality.VIDEO, 64, 48, 1000, 100.0), options)
    metadata = VideoMetadata(1000, 10.0, frames_indices=planned.frames)
    counted = reference.processor.image_processor([picture(0, 64, 48)])["num_soft_tokens_per_image"]
    inputs = {"num_soft_tokens_per_video": counted, "video_metadata": [metadata]}
    assert planned.frames == [0, 250, 500, 750]
    assert planned.text == reference.processor.replace_video_token(inputs, 0)


@pytest.mark.parametrize(
    "name", ["gemma4 with shared KV", pytest.param("gemma4 with experts", marks=pytest.mark.slow)]
)
def test_an_adapter_on_every_linear_module_of_ours_matches_peft(architecture, name, tmp_path):
    folder, reference = architecture(name)
    modules = reference.model.named_modules()
    linear = [name for name, module in modules if type(module) is torch.nn.Linear]
    targets = "|".join(name for name in linear if "audio_tower" not in name and name != "lm_head")
    turns = conversations(reference)[0]
    expected = write_adapter(reference, tmp_path, targets, lora_alpha=1).greedy(turns, 4)
    request = chat(turns, max_tokens=4, logprobs=True)
    request.model = "all"
    with local_cluster(folder, "epd", adapters={"all": str(tmp_path)}) as cluster:
        assert_matches(cluster.generate(request), expected)
