"""A config that disagrees with its weights is refused wherever transformers' shapes differ."""

import copy
import functools
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import packing, tiny
from support.families import FAMILIES
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.layers.decoder import DecoderWeights
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.loading.shard import UNSHARDED, Shard
from triptych.runners.models.registry import open_model

WRITERS = FAMILIES | {"bert": tiny.write_bert, "whisper": tiny.write_whisper}
SIZE_KEY = re.compile(r"size$|dim$|heads$|experts$|channels$|bins$|tiles$|position|d_model|scale_f")
MISMATCH = r"^(\S+) has the shape (\(.*\)), but the config implies (\(.*\))$"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: WRITERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def checkpoint(written, tmp_path):
    """Gives a copy of a family's tiny checkpoint, which the test may change."""
    return lambda name: shutil.copytree(written(name), tmp_path / name)


def load(folder, config=None, shard=UNSHARDED):
    """Loads what every role would under this config, and returns the names of the tensors read."""
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    family = open_model(str(folder))
    weights = WeightLoader(family, EagerKernels(1), shard)
    if isinstance(family, DecoderFamily):
        DecoderWeights(family, weights)
        family.model_state(weights)
    if family.encoder_spec:
        family.load_encoder(weights)
    return weights.names_read


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def changed(config, section, **changes):
    config = copy.deepcopy(config)
    config.get(section, config).update(changes)
    return config


def size_keys(config):
    for section in ("", "text_config", "vision_config"):
        for key, value in (config.get(section, {}) if section else config).items():
            if type(value) is int and value and SIZE_KEY.search(key):
                yield section, key, value


def transformers_shapes(config):
    """The shapes of the model that transformers builds, or None if it refuses the config."""
    model_class = getattr(transformers, config["architectures"][0])
    try:
        with torch.device("meta"):
            model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    except Exception:  # Its validators share no base class.
        return None
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_each_size_is_refused_exactly_when_it_changes_a_shape(checkpoint, name):
    config = read_config(folder := checkpoint(name))
    original, tensors = transformers_shapes(config), load_file(folder / "model.safetensors")
    refused = 0
    for section, key, value in size_keys(config):
        for size in {value // 2, value * 2} - {0}:
            wrong = changed(config, section, **{key: size})
            if transformers_shapes(wrong) == original:
                load(folder, wrong)
                continue
            with pytest.raises(SetupError, match=f"{MISMATCH}|transformers refuses") as error:
                load(folder, wrong)
                pytest.fail(f"{section} {key} = {size} was accepted")
            if "transformers refuses" in str(error.value):
                continue
            tensor, found, implied = re.match(MISMATCH, str(error.value)).groups()
            assert str(tuple(tensors[tensor].shape)) == found != implied
            refused += 1
    assert refused >= 8


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WRITERS, *packing.LAYOUTS])
def test_any_one_tensor_of_another_shape_is_named(checkpoint, tmp_path, monkeypatch, name):
    if name in packing.FORMS:
        folder = packing.write(checkpoint("qwen2"), tmp_path, name)[0]
    else:
        folder = checkpoint(name)
    open_tensor = WeightLoader._open
    for victim in load(folder):

        def widened(self, name, victim=victim):
            tensor, _ = open_tensor(self, name)
            if self._prefix + name == victim:
                tensor = torch.zeros(len(tensor) + 1, *tensor.shape[1:], dtype=tensor.dtype)
            return tensor, self._prefix + name

        monkeypatch.setattr(WeightLoader, "_open", widened)
        with pytest.raises(SetupError, match=f"^{victim} has the shape"):
            load(folder)


@pytest.mark.parametrize("form", [None, "int4", "int4 reordered", "int8", "fp8", "awq"])
@pytest.mark.parametrize("shard", [UNSHARDED, Shard(0, 2), Shard(1, 2)], ids=str)
def test_every_rank_refuses_plain_and_quantized_weights(tmp_path, form, shard):
    folder = tiny.write_text_model(tmp_path / "source", "Qwen3", intermediate_size=96, head_dim=16)
    if form:
        folder = packing.write(folder, tmp_path, form)[0]
    load(folder, config := read_config(folder), shard)
    keys = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    wrong = [{key: size} for key in keys for size in (config[key] // 2, config[key] * 2)]
    if form:
        groups = {"group_size": 4, "weight_block_size": [16, 16]}
        wrong.append({"quantization_config": config["quantization_config"] | groups})
    for change in wrong:
        with pytest.raises(SetupError, match=MISMATCH):
            load(folder, config | change, shard)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_experts_load_in_either_order(checkpoint, transposed):
    config = read_config(folder := checkpoint("qwen3_vl_moe"))
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        weight = tensors[name].mT
        scales = torch.ones(len(weight), *(-(-size // 16) for size in weight.shape[1:]))
        for key, tensor in ((name, weight.to(torch.float8_e4m3fn)), (f"{name}_scale_inv", scales)):
            tensors[key] = (tensor.mT if transposed else tensor).contiguous()
    save_file(tensors, path)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    load(folder, config)
    for size in (10, 24, 48):
        with pytest.raises(SetupError, match=r"experts\.gate_up_proj has the shape"):
            load(folder, changed(config, "text_config", moe_intermediate_size=size))


@pytest.mark.parametrize(("suffix", "shape"), [("_weight_scale", ()), ("_scale_inv", (6, 1, 1))])
def test_fused_fp8_experts_may_have_one_scale_or_one_each(checkpoint, suffix, shape):
    config = read_config(folder := checkpoint("qwen3_vl_moe"))
    tensors = load_file(path := folder / "model.safetensors")
    experts = "model.language_model.layers.0.mlp.experts"
    codes = tensors[f"{experts}.down_proj"].to(torch.float8_e4m3fn)
    scales = torch.rand(shape)
    packed = {f"{experts}.down_proj": codes, f"{experts}.down_proj{suffix}": scales}
    save_file(tensors | packed, path)
    load(folder, config | {"quantization_config": {"quant_method": "fp8"}})
    weights = WeightLoader(open_model(str(folder)), EagerKernels(1)).at(experts)
    weight = weights.read_fused_expert("down_proj", Shard(1, 2).row_parallel(48, 20), 4, 6)
    assert weight.dense().equal((codes.float() * scales)[4].T[:, 10:])


@pytest.mark.parametrize(
    ("form", "name", "change", "cause"),
    [
        ("fp8", "model.embed_tokens.weight", torch.float8_e4m3fn, "only linear modules may be"),
        ("fp8", "model.layers.0.mlp.up_proj.weight", torch.float8_e5m2, "is torch.float8_e5m2"),
        ("fp8", "model.layers.0.mlp.up_proj.weight_scale_inv", torch.uint8, "implies floats"),
        ("awq", "model.layers.0.mlp.act.scales", torch.float16, "scaled activations"),
        (None, "model.layers.0.mlp.up_proj.weight", torch.int8, "config does not say how"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(checkpoint, tmp_path, form, name, change, cause):
    folder = checkpoint("qwen2")
    folder = packing.write(folder, tmp_path, form)[0] if form else folder
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {name: tensors.get(name, torch.ones(100)).to(change)}, path)
    with pytest.raises(SetupError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("name", "section", "change", "cause"),
    [
        ("llava", "vision_config", {"num_attention_heads": 3}, "not a multiple of the number"),
        ("llama", "", {"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ("qwen3_vl", "vision_config", {"depth": 1}, r"taps the layers \[0, 1\]"),
        ("mllama", "text_config", {"num_hidden_layers": 4}, "cross_attention_layers"),
        ("mllama", "vision_config", {"intermediate_layers_indices": [0]}, "72 features"),
    ],
)
def test_a_config_at_odds_with_itself_is_refused(checkpoint, name, section, change, cause):
    folder = checkpoint(name)
    with pytest.raises(SetupError, match=cause):
        load(folder, changed(read_config(folder), section, **change))


@pytest.mark.parametrize(
    ("name", "section", "key"),
    [
        ("llama", "", "num_hidden_layers"),
        ("llava", "vision_config", "num_hidden_layers"),
        ("qwen2_5_vl", "vision_config", "depth"),
        ("whisper", "", "encoder_layers"),
    ],
)
def test_further_layers_are_left_out_with_a_warning(checkpoint, caplog, name, section, key):
    everything = load(folder := checkpoint(name))
    assert "The checkpoint has more" not in caplog.text
    assert load(folder, changed(read_config(folder), section, **{key: 1})) < everything
    assert "than the config's 1" in caplog.text


def test_mtp_tensors_are_ignored_in_silence(checkpoint, caplog):
    path = checkpoint("qwen3_5") / "model.safetensors"
    save_file(load_file(path) | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(3, 3)}, path)
    load(path.parent)
    assert "The checkpoint has more" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "defaults"),
    [
        ("Mistral", {"intermediate_size": 14336, "num_key_value_heads": 8}),
        ("Qwen3", {"head_dim": 128}),
        ("Qwen3Moe", {"moe_intermediate_size": 768, "num_key_value_heads": 4}),
    ],
)
def test_a_size_left_to_the_class_is_accepted(tmp_path, kind, defaults):
    experts = {"num_experts": 8} if kind == "Qwen3Moe" else {}
    folder = tiny.write_text_model(tmp_path, kind, num_attention_heads=8, **defaults, **experts)
    load(folder, {key: value for key, value in read_config(folder).items() if key not in defaults})


def test_the_expert_count_may_have_its_published_name(checkpoint):
    config = read_config(folder := checkpoint("qwen3_moe"))
    config.pop("num_local_experts", None)
    load(folder, config | {"num_experts": 5})
    with pytest.raises(SetupError, match=r"gate\.weight has the shape \(5, 48\)"):
        load(folder, config | {"num_experts": 4})
