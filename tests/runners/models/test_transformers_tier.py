"""What the transformers tier does besides answering as transformers does."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import packing, tiny
from support.adapters import write_adapter
from support.any_reference import AnyReference
from support.cluster import chat, local_cluster
from support.reference import Reference, assert_matches
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.execution.lm_runner import LmRunner
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.models.registry import open_model

TURNS = [("user", ["What is in it? 12 red rockets. " * 3])]


def load_lm(folder, precision="float32", model_impl="auto"):
    family = open_model(str(folder), model_impl)
    return LmRunner(family, open_cpu_kernels(1, precision), RunnerConfig(2, kv_bytes=1 << 22))


def test_a_native_model_can_be_forced_into_it(family_model):
    folder, _ = family_model("qwen2_5_vl")
    reference = Reference(folder, pillow=True)
    turns = [("user", [tiny.picture(1), "What?"])]
    with local_cluster(folder, model_impl="transformers") as cluster:
        assert cluster.status().tier == "transformers"
        response = cluster.generate(chat(turns, logprobs=True))
        assert_matches(response, reference.greedy(turns, 12), 5e-3)
        for size in ((60_000, 1), (2, 60_000), (1, 1)):
            assert cluster.generate(chat([("user", [tiny.picture(0, *size)])])).media[0].tokens


def test_a_rope_that_changes_with_length_is_served_up_to_that_length(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512}
    runner = load_lm(tiny.write_text_model(tmp_path, rope_parameters=rope | factors))
    assert runner.context_length == 512


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_it_starts_in_every_precision(architecture, precision):
    assert load_lm(architecture("llama4_text")[0], precision).kv_cache.window.window.chunked


@pytest.mark.parametrize(("name", "form"), [("mixtral", "awq"), ("llama4_text", "float channel")])
def test_packed_modules_and_experts(architecture, tmp_path, name, form):
    source = shutil.copytree(architecture(name)[0], tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    stacks = {key: tensors.pop(key) for key in list(tensors) if key.endswith("_proj")}
    for key, stack in stacks.items():  # Llama 4's quantisers save each expert's own modules.
        experts, _, kind = key.rpartition(".")
        names = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
        for index, matrix in enumerate(stack):
            for module, part in zip(names, matrix.T.chunk(len(names)), strict=True):
                tensors[f"{experts}.{index}.{module}.weight"] = part.contiguous()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    packed, plain = packing.write(source, tmp_path, form)
    tensors = load_file(plain / "model.safetensors")
    for key, stack in stacks.items():
        experts, _, kind = key.rpartition(".")
        names = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
        rows = [
            [tensors.pop(f"{experts}.{i}.{n}.weight") for n in names] for i in range(len(stack))
        ]
        tensors[key] = torch.stack([torch.cat(parts).T for parts in rows]).contiguous()
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    with local_cluster(packed) as cluster:
        response = cluster.generate(chat(TURNS, logprobs=True, top_logprobs=3))
        assert any(".experts." in name for name in cluster.service("lm").runner.tensor_names)
    assert_matches(response, AnyReference(plain).greedy(TURNS, 12))


def test_a_model_whose_rows_meet_outside_attention_is_refused(architecture, monkeypatch):
    mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    monkeypatch.setattr(mlp, "forward", lambda _, x: x.cumsum(1))
    with pytest.raises(SetupError, match="this gpt2: with paged attention, its results differ"):
        load_lm(architecture("gpt2")[0])


def test_a_tensor_that_is_missing_or_misshapen_is_named(architecture, tmp_path):
    folder = shutil.copytree(architecture("gpt2")[0], tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    for change, cause in (
        ({"n_layer": 3}, r"no tensor transformer\.h\.2"),
        ({"n_inner": 8}, "has the shape"),
    ):
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(SetupError, match=cause):
            load_lm(folder)


def test_a_picture_whose_tokens_see_each_other_is_refused(architecture):
    family = open_model(str(architecture("gemma3")[0]), "transformers")
    with pytest.raises(SetupError, match="some of its tokens attend to later ones"):
        EncoderRunner(family, open_cpu_kernels(1, "float32"))


def test_each_role_holds_only_its_own_modules(architecture):
    family = open_model(str(architecture("internvl")[0]))
    tower = EncoderRunner(family, open_cpu_kernels(1, "float32"))._tower._model
    decoder = load_lm(architecture("internvl")[0]).state._body.model
    assert {name.split(".")[1] for name in tower.state_dict()} == {
        "vision_tower",
        "multi_modal_projector",
    }
    assert {name.split(".")[1] for name in decoder.state_dict()} == {"language_model"}


def test_adapters_and_tensor_parallelism_are_refused_by_name(architecture, tmp_path):
    folder, reference = architecture("gpt2")
    write_adapter(reference, tmp_path, ["c_attn"], fan_in_fan_out=True)
    for settings, cause in (
        ({"adapters": {"a": str(tmp_path)}}, "adapters need a native family|fan_in_fan_out"),
        ({"pools": {"lm": {"tensor_parallel": 2}}}, "nor under tensor parallelism"),
    ):
        with pytest.raises(Exception, match=cause), local_cluster(folder, **settings):
            pass
