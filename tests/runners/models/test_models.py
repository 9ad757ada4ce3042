import json
import shutil

import numpy as np
import pytest
import torch

from support import tiny
from support.cluster import chat, local_cluster
from support.reference import Reference, assert_matches
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.interface.errors import SetupError
from triptych.runners.models.registry import open_model

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TEXT_MODELS = {
    "llama": {},
    "llama3-tied-sharded": {
        "rope_parameters": LLAMA3,
        "tie_word_embeddings": True,
        "shard": "50KB",
    },
    "linear-rope-biases": {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "qwen2-yarn": {
        "kind": "Qwen2",
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "rope_theta": 1e4,
            "original_max_position_embeddings": 512,
        },
    },
    "mistral-bf16": {"kind": "Mistral", "dtype": torch.bfloat16, "sliding_window": 512},
    "qwen2-fp16": {"kind": "Qwen2", "dtype": torch.float16},
    "qwen3": {"kind": "Qwen3", "head_dim": 20},
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models_match_transformers(tmp_path, name):
    folder = tiny.write_text_model(tmp_path, **TEXT_MODELS[name])
    turns = [("system", ["Be brief."]), ("user", ["What is in it? 12 red rockets " * 6])]
    with local_cluster(folder, "e-p-d") as cluster:
        assert [r.role for r in cluster.status().replicas] == ["gateway", "prefill", "decode"]
        response = cluster.generate(chat(turns, max_tokens=20, logprobs=True, top_logprobs=3))
    assert_matches(response, Reference(folder).greedy(turns, 20))


@pytest.mark.parametrize(("kind", "kernels"), [("SmolVLM", "portable"), ("Idefics3", "torch")])
def test_other_classes_and_kernels_match_transformers(tmp_path, monkeypatch, kind, kernels):
    monkeypatch.setenv("TRIPTYCH_KERNELS", kernels)
    folder, turns = tiny.write_vision_model(tmp_path, kind), [("user", [tiny.picture(1), "What?"])]
    with local_cluster(folder, "e-p-d") as cluster:
        assert {r.kernels for r in cluster.status().replicas if r.parts} == {kernels}
        assert_matches(
            cluster.generate(chat(turns, logprobs=True)), Reference(folder).greedy(turns, 12)
        )


@pytest.mark.parametrize("low", [False, True])
def test_tiles_equal_the_processors(vision_model, reference, low):
    processor = open_model(str(vision_model)).processor
    sizes = [(1, 1), (22, 3), (3, 22), (48, 48), (3000, 2), (2, 3000), (144, 97)]
    for size in sizes + np.random.default_rng(0).integers(1, 400, (40, 2)).tolist():
        picture = tiny.picture(0, *size)
        expected = reference.inputs([("user", [picture])], low)["pixel_values"][0]
        units = tiny.units(processor, picture, low)
        pixels = np.stack([np.frombuffer(u.data, np.uint8).reshape(u.shape) for u in units])
        assert np.array_equal(pixels, (expected * 127.5 + 127.5).round().permute(0, 2, 3, 1)), size


def test_an_encoder_refuses_a_text_model(text_model):
    with pytest.raises(SetupError, match="text-only"):
        EncoderRunner(open_model(str(text_model)), open_cpu_kernels(1, "float32"))


def test_identity_follows_content_not_path(text_model, tmp_path):
    copy = shutil.copytree(text_model, tmp_path / "copy")
    original = open_model(str(text_model)).checkpoint.digest
    assert open_model(str(copy)).checkpoint.digest == original
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert open_model(str(copy)).checkpoint.digest != original


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5"}, "this t5: it is neither a decoder nor"),
        ({"model_type": "homemade", "auto_map": {}}, "'homemade', and a checkpoint's own code"),
        ({"model_type": "bloom"}, "does not go through AttentionInterface"),
        ({"model_type": "qwen3_next"}, "layers of the type linear_attention"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "it has cross-attention"),
        ({"model_type": "gpt2", "architectures": ["GPT2Model"]}, "saved as GPT2Model"),
        ({"quantization_config": {}}, "quantised"),
    ],
)
def test_what_is_unsupported_is_named(text_model, tmp_path, change, cause):
    config = json.loads((text_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(SetupError, match=cause):
        open_model(str(tmp_path))
