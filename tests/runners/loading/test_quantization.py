"""What a config alone says of a checkpoint's packing."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.packing import FORMS
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.quantization import QuantizationConfig

LAYER, TOWER = "model.language_model.layers.1", "model.visual.blocks.0.attn.qkv"
UP, QUERY = f"{LAYER}.mlp.up_proj", f"{LAYER}.self_attn.q_proj"
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")

    def read(saved, modelopt=None):
        config = {"model_type": "llama", "quantization_config": saved}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "hf_quant_config.json").write_text(json.dumps(modelopt or {}))
        return QuantizationConfig.read(Checkpoint(folder))

    return read


def compressed(*groups, **config):
    groups = {str(i): {"targets": t, "weights": w} for i, (t, w) in enumerate(groups)}
    return FORMS["w4a16"] | {"config_groups": groups} | config


@pytest.mark.parametrize(
    ("saved", "name", "bits"),
    [
        (None, "", {UP: None}),
        (
            FORMS["int4"]
            | {"group_size": 128}
            | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, r"+:.*\.2\.": {"bits": 8}}},
            "GPTQ, 4 bits",
            {UP: 4.5, QUERY: None, "lm_head": None, TOWER: None, UP.replace("1", "2"): 8.5},
        ),
        (FORMS["int8"] | {"lm_head": True}, "GPTQ, 8 bits", {"lm_head": 8, TOWER: None}),
        (
            FORMS["awq"] | {"group_size": 64, "version": "GEMM", "modules_to_not_convert": ["mlp"]},
            "AWQ, 4 bits",
            {QUERY: 5, UP: None, TOWER: None, "lm_head": None},
        ),
        (
            FORMS["fp8"]
            | {"weight_block_size": [128, 128]}
            | {"modules_to_not_convert": [f"{LAYER}.mlp.gate", "visual"]},
            "FP8, by block",
            {f"{LAYER}.mlp.gate_proj": 8.5, f"{LAYER}.mlp.gate": None, TOWER: None},
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": [f"{LAYER}.self_attn*"]},
            "ModelOpt FP8",
            {UP: 8, QUERY: None, "model.language_model.embed_tokens": None},
        ),
        (
            compressed(
                (["Linear"], {"num_bits": 4, "group_size": 128}),
                (["re:.*down_proj$"], {"num_bits": 8, "strategy": "channel"}),
                ignore=["language_model.model.layers.1.self_attn.q_proj", "re:visual.*"],
            ),
            "compressed-tensors, 4 bits and 8 bits",
            {UP: 4.5, f"{LAYER}.mlp.down_proj": 8, QUERY: None, TOWER: None},
        ),
    ],
)
def test_a_name_and_each_modules_bits(read, saved, name, bits):
    quantization = read(saved)
    assert (quantization.name, {m: quantization.bits_for(m) for m in bits}) == (name, bits)


def test_hf_quant_config_alone_is_enough(read):
    assert read(None, FORMS["modelopt"]).name == "ModelOpt FP8"
    with pytest.raises(SetupError, match="NVFP4"):
        read(None, {"quantization": {"quant_algo": "NVFP4"}})


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
            | {"quantized_layers": {UP: {"quant_algo": "NVFP4"}}},
            "MIXED_PRECISION, NVFP4",
        ),
        (compressed((["Linear"], NVFP4), format="nvfp4-pack-quantized"), "NVFP4"),
        (compressed((["Linear"], {"num_bits": 3})), "int3"),
        (compressed((["Embedding"], {"num_bits": 4})), "embeddings"),
        (FORMS["w4a16"] | {"format": "marlin-24"}, "marlin-24"),
        (FORMS["w8a8"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (FORMS["w4a16"] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        (FORMS["awq"] | {"version": "gemv"}, "gemv"),
        (FORMS["int4"] | {"dynamic": {".*up_proj": {"bits": 2}}}, "GPTQ of 2 bits"),
        (FORMS["int4"] | {"checkpoint_format": "marlin"}, "marlin"),
        (FORMS["int4"] | {"dynamic": {"-:(": {}}}, "amiss"),
        (FORMS["fp8"] | {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_anything_else_is_refused_by_name(read, saved, cause):
    with pytest.raises(SetupError, match=cause):
        read(saved)


KEYS = sorted({key for form in FORMS.values() for key in form} | {"modules_to_not_convert"})
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.text("a(*.", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)


@given(st.sampled_from(list(FORMS)), st.sampled_from(KEYS), JSON)
def test_any_value_is_accepted_or_refused_with_a_cause(read, form, key, value):
    try:
        bits = read(FORMS[form] | {key: value}).bits_for(UP)
    except SetupError as error:
        assert "quantised" in str(error)
    else:
        assert bits is None or 4 <= bits <= 72
