"""Each of PEFT's options gives PEFT's logprobs, or a refusal that names it."""

import copy
import dataclasses
import json

import grpc
import peft
import pytest
import torch

from support.adapters import write_adapter
from support.cluster import local_cluster, question
from support.reference import Reference, assert_matches
from triptych.protos.v1 import admin_pb2
from triptych.runners.loading.lora import CONFIG

TURNS = [("user", ["Hi"])]
REFUSED = {
    *("megatron_config", "trainable_token_indices", "use_dora", "velora_config", "use_qalora"),
    *("alora_invocation_tokens", "monteclora_config", "layer_replication", "lora_bias"),
    *("target_parameters", "use_bdlora", "arrow_config", "kasa_config"),
}


@pytest.fixture(scope="module")
def cluster(text_model):
    with local_cluster(text_model) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def base(text_model):
    return Reference(text_model)


def load(cluster, folder):
    cluster.admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="tuned", source=str(folder)))


def train(tuned):
    with torch.no_grad():
        for name, weight in tuned.model.named_parameters():
            if "lora_" in name:
                weight += 0.2 * torch.randn_like(weight)


def assert_served_as(cluster, expected):
    request = question("Hi", logprobs=True)
    request.model = "tuned"
    assert_matches(cluster.generate(request), expected.greedy(TURNS, 12))


@pytest.mark.parametrize(
    "options",
    [
        *({"init_lora_weights": way} for way in (True, "gaussian", "orthogonal", "mica", "nora")),
        {"init_lora_weights": "eva", "eva_config": peft.EvaConfig()},
        {"fan_in_fan_out": True, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"layers_to_transform": [1], "layers_pattern": "layers", "exclude_modules": ["q_proj"]},
        {"ensure_weight_tying": True, "modules_to_save": ["classifier"]},
    ],
    ids=lambda options: str(next(iter(options.items()))),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_accepted_option_gives_pefts_logprobs(cluster, base, tmp_path, options):
    tuned = write_adapter(base, tmp_path, ["q_proj", "v_proj"], **options)
    train(tuned)
    tuned.model.save_pretrained(tmp_path)
    tuned.model = peft.PeftModel.from_pretrained(copy.deepcopy(base.model), tmp_path).eval()
    load(cluster, tmp_path)
    assert_served_as(cluster, tuned)


@pytest.mark.parametrize("way", ["pissa", "pissa_niter_2", "olora"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_that_changed_the_base_is_refused_until_converted(cluster, base, tmp_path, way):
    tuned = write_adapter(base, tmp_path / "raw", ["v_proj"], init_lora_weights=way)
    with pytest.raises(grpc.RpcError, match=f"init_lora_weights='{way}'"):
        load(cluster, tmp_path / "raw")
    tuned.model.peft_config["default"].init_lora_weights = True
    tuned.model.save_pretrained(tmp_path / "initial")
    tuned.model.peft_config["default"].init_lora_weights = way
    train(tuned)
    tuned.model.save_pretrained(
        tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial")
    )
    load(cluster, tmp_path / "plain")
    assert_served_as(cluster, tuned)


def test_any_other_option_is_refused_by_name_unless_it_is_off(cluster, base, tmp_path):
    write_adapter(base, tmp_path, ["v_proj"])
    saved = json.loads((tmp_path / CONFIG).read_text())
    ways = ("corda", "loftq", "lora_ga", "astra", "next_years")
    changes = [("init_lora_weights", way) for way in ways]
    changes += [(option, True) for option in (*REFUSED, "use_next_years")]
    for option, value in changes:
        (tmp_path / CONFIG).write_text(json.dumps(saved | {option: value}))
        with pytest.raises(grpc.RpcError, match=f"with {option}"):
            load(cluster, tmp_path)
    (tmp_path / CONFIG).write_text(json.dumps(saved | {"use_next_years": False}))
    load(cluster, tmp_path)


def test_every_option_of_the_installed_peft_has_been_judged():
    from triptych.runners.loading.lora_options import KNOWN_OPTIONS

    options = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert options == KNOWN_OPTIONS | REFUSED | {"init_lora_weights"}
