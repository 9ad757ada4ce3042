"""LoRA adapters, held to peft."""

import shutil
import time
from functools import partial

import grpc
import httpx
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.cluster import chat, eventually, local_cluster, paused, tokens_of
from support.hub import mock_hub
from support.processes import triptych
from support.reference import Reference, assert_matches
from support.tiny import picture
from triptych.protos.v1 import admin_pb2
from triptych.runners.loading.lora import WEIGHTS
from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.release import Release
from triptych.services.config.validation import parse_config
from triptych.services.gateway.pipeline import retries
from triptych.services.replica import launcher
from triptych.services.runtime.directory import WantedModel

TURNS = [("user", [picture(7), "What is in it?"])]
KINDS = {
    "lm": (
        r".*text_model.*_proj|lm_head",
        {"alpha_pattern": {"v_proj": 20}, "rank_pattern": {"up_proj": 2}},
    ),
    "tower": (r".*(vision_model.*(_proj|fc\d)|modality_projection.proj)", {"use_rslora": True}),
    "both": (["v_proj"], {"r": 17}),
}


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    """Maps each adapter's name to its folder and to peft's answer."""
    made = {}
    for seed, (name, (targets, options)) in enumerate(KINDS.items()):
        adapted = write_adapter(
            reference, folder := tmp_path_factory.mktemp(name), targets, seed, **options
        )
        made[name] = folder, adapted.greedy(TURNS, 12)
    return made


def request_for(name, **options):
    request = chat(TURNS, logprobs=True, **options)
    request.model = name
    return request


def load(cluster, name, source):
    return cluster.admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name=name, source=str(source)))


@pytest.mark.parametrize("topology", ["e-p-d", "epd"])
def test_adapters_match_peft_in_one_batch(vision_model, reference, adapters, topology):
    expected = {name: answer for name, (_, answer) in adapters.items()} | {
        "": reference.greedy(TURNS, 12)
    }
    assert len({tuple(answer[1]) for answer in expected.values()}) == 4
    with local_cluster(vision_model, topology, adapters={"both": str(adapters["both"][0])}) as own:
        assert list(load(own, "lm", adapters["lm"][0]).parts) == ["lm"]
        assert list(load(own, "tower", adapters["tower"][0]).parts) == ["encoder"]
        encoded = {
            name: own.generate(request_for(name)).usage for name in ("", "lm", "tower", "both")
        }
        assert [usage.encoded_units for usage in encoded.values()] == [7, 0, 7, 7]
        assert not any(usage.cached_tokens for usage in encoded.values())

        runner, mixed = own.launcher.replicas[-1].services[-1].runner, []
        real = runner.step  # It is slowed below, so that no answer ends before the last begins.
        runner.step = lambda sequences, media: (
            mixed.append({id(s.adapter) for s in sequences})
            or time.sleep(0.05)
            or real(sequences, media)
        )
        with paused(runner, "step"):
            calls = {name: own.generate.future(request_for(name)) for name in expected}
            eventually(lambda: len(own.launcher.replicas[-1].services[-1]._streams) == 4)
        for name, call in calls.items():
            assert_matches(call.result(), expected[name])
        assert max(map(len, mixed)) == 3


def test_new_weights_under_an_old_name_leave_nothing_stale(cluster, adapters, tmp_path):
    for name in ("both", "lm", "tower"):
        shutil.copytree(adapters[name][0], tmp_path / "adapter")
        body = {"lora_name": "mine", "lora_path": str(tmp_path / "adapter")}
        assert httpx.post(f"{cluster.url}/v1/load_lora_adapter", json=body).is_success
        shutil.rmtree(tmp_path / "adapter")
        assert_matches(cluster.generate(request_for("mine")), adapters[name][1])
    cards = httpx.get(f"{cluster.url}/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("tiny", None), ("mine", "tiny")]
    assert triptych("adapter", "list", "--address", cluster.address).stdout == "mine\n"
    assert triptych("adapter", "unload", "mine", "--address", cluster.address).returncode == 0
    with pytest.raises(grpc.RpcError, match="not served here"):
        cluster.generate(request_for("mine"))


def test_a_replica_that_has_dropped_an_adapter_gets_it_again(vision_model, adapters):
    sources = {name: str(folder) for name, (folder, _) in adapters.items()}
    with local_cluster(vision_model, "e-p-d", adapters=sources, max_adapters=1) as own:
        names = [*adapters] * 3
        for name, response in zip(names, own.together(map(request_for, names)), strict=True):
            assert tokens_of(response) == adapters[name][1][1]


def test_what_cannot_be_honored_is_refused_at_load(cluster, reference, text_model, tmp_path):
    write_adapter(reference, tmp_path / "dora", ["q_proj"], use_dora=True)
    write_adapter(reference, tmp_path / "table", ["embed_tokens"])
    write_adapter(Reference(text_model), tmp_path / "other", ["q_proj"])
    shutil.copytree(tmp_path / "other", tmp_path / "cut")
    (tmp_path / "cut/adapter_model.safetensors").write_bytes(b"x" * 99)
    causes = {
        "dora": "use_dora",
        "table": "only linear modules",
        "other": "no linear module model.layers.0",
        "cut": "not a PEFT adapter",
        "none": "no folder",
    }
    for folder, cause in causes.items():
        with pytest.raises(grpc.RpcError, match=cause):
            load(cluster, "bad", tmp_path / folder)
    with pytest.raises(grpc.RpcError, match="set in the config"):
        load(cluster, "tiny", tmp_path / "other")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_no_numbers_are_refused_at_load(cluster, adapters, tmp_path, dtype, value):
    shutil.copytree(adapters["both"][0], folder := tmp_path / "adapter")
    tensors = {name: t.to(dtype) for name, t in load_file(folder / WEIGHTS).items()}
    tensors[max(tensors)][-1, -1] = value
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(grpc.RpcError, match=f"{max(tensors)} has NaN"):
        load(cluster, "bad", folder)


def test_adapters_are_budgeted_in_bytes(vision_model, reference, adapters, tmp_path):
    write_adapter(reference, tmp_path / "large", KINDS["lm"][0], r=64)
    sources = {name: adapters[name][0] for name in ("lm", "both")}
    with local_cluster(vision_model, "e-p-d", adapter_cache_mb=0.25) as own:
        with pytest.raises(grpc.RpcError, match=r"has 0.25 MiB for adapters \(adapter_cache_mb"):
            load(own, "large", tmp_path / "large")
        for name, folder in sources.items():
            load(own, name, folder)
        caches = [own.service(pool).adapters for pool in ("prefill", "decode")]
        for cache in caches:  # The count is what the kernels hold, but for their padding.
            for entry in cache._entries.values():
                assert 1 <= sum(m.nbytes for m in entry.adapter.matrices) / entry.size < 1.1
            cache.max_bytes = cache.used_bytes - 1  # Either adapter fits, and both do not.
            cache._entries.clear()
        names = [*sources] * 3
        for name, response in zip(names, own.together(map(request_for, names)), strict=True):
            assert tokens_of(response) == adapters[name][1][1]
        assert all(0 < cache.used_bytes <= cache.max_bytes for cache in caches)


def test_a_gateway_holds_only_so_many_bytes_of_adapters(vision_model, adapters):
    folder = adapters["lm"][0]
    limits = {"loaded_adapters_mb": 1.5 * (folder / WEIGHTS).stat().st_size / 2**20}
    with local_cluster(vision_model, "epd", limits=limits) as own:
        load(own, "first", folder)
        load(own, "first", folder)
        with pytest.raises(grpc.RpcError, match="loaded_adapters_mb"):
            load(own, "second", folder)
        own.admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="first"))
        assert load(own, "second", folder).parts == ["lm"]


def test_an_adapter_that_fells_replicas_is_sent_only_four_times(
    vision_model, adapters, monkeypatch
):
    def die(part):
        sent.append(part)
        raise OSError("the gateway sees a call fail, as when the replica is killed")

    monkeypatch.setattr(retries, "RECOVERY_SECONDS", 0)
    sent, sources = [], {"lm": str(adapters["lm"][0])}
    with local_cluster(vision_model, "epd", adapters=sources) as own:
        own.service("lm").runner.load_lora = die
        with pytest.raises(grpc.RpcError, match="4 replicas in a row"):
            own.generate(request_for("lm"), timeout=60)
        assert len(sent) == 4


def test_a_gateway_that_starts_with_other_files_than_were_deployed_serves_all_but_that_adapter(
    vision_model, adapters, tmp_path, monkeypatch
):
    sources = {"tuned": str(shutil.copytree(adapters["lm"][0], tmp_path / "adapter"))}
    config = parse_config({"model": str(vision_model), "adapters": sources})
    digests = Release.of(complete_config(config)).models[""].adapter_digests
    monkeypatch.setattr(launcher, "WantedModel", partial(WantedModel, adapter_digests=digests))
    shutil.copytree(adapters["both"][0], sources["tuned"], dirs_exist_ok=True)
    with local_cluster(vision_model, "epd", adapters=sources) as own:
        assert len(tokens_of(own.generate(request_for("tiny")))) == 12
        with pytest.raises(grpc.RpcError, match="changed since it was deployed"):
            own.generate(request_for("tuned"))


def test_a_release_pins_a_hub_adapter_to_its_commit(vision_model, adapters, tmp_path, monkeypatch):
    commit = "1" * 40
    files = {file.name: file.read_bytes() for file in adapters["lm"][0].iterdir()}
    config = parse_config({"model": str(vision_model), "adapters": {"tuned": "a/b"}})
    with mock_hub({commit: files}, {"main": commit}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        release = Release.of(complete_config(config))
    assert release.models[""].config.adapters == {"tuned": f"a/b@{commit}"}
