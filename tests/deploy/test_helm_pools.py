"""The chart's worker groups: their resources, images and models."""

import json
import shlex
import sys

import pytest

from support.chart import (
    EMBEDDER,
    EVERYTHING,
    SPEECH,
    groups,
    helm,
    pools_of,
    render,
    run,
    user_config,
)
from triptych.services.config.validation import parse_config


def custom_resources(group):
    """As KubeRay reads them: it trims the quotes, and undoes no escapes."""
    return json.loads(group["rayStartParams"]["resources"].strip("'\"` "))


@pytest.mark.parametrize("values", [{}, EVERYTHING, {"config": {"ec": "valkey://cache"}}])
def test_each_pool_has_a_group_of_locked_down_pods(values):
    helm("lint", "--strict", values=values)
    objects = render(values | {"serviceMonitor": {"enabled": True}})
    service = objects["RayService"]
    pools = pools_of(service)
    assert pools.keys() | {"store"} == groups(service).keys()
    assert groups(service)["store"]["replicas"] == int("store" in pools)
    selected = []
    for name in pools:
        group = groups(service)[name]
        assert (custom_resources(group), group["replicas"]) == (
            pools[name].resources,
            pools[name].minimum,
        )
        pod, labels = group["template"]["spec"], group["template"]["metadata"]["labels"]
        assert (pod["securityContext"]["runAsNonRoot"], pod["enableServiceLinks"]) == (True, False)
        limits = pod["containers"][0]["resources"].get("limits", {})
        assert limits.get("nvidia.com/gpu") == (1 if pools[name].device == "gpu" else None)
        selected += [name] * (objects["Service"]["spec"]["selector"].items() <= labels.items())
    assert selected == ["gateway"]
    monitored = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert monitored.items() <= objects["Service"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("device", "limit", "ranks"),
    [("gpu", "nvidia.com/gpu", 4), ("neuron", "aws.amazon.com/neuroncore", 1)],
)
def test_a_pod_holds_all_the_ranks_of_a_replica(device, limit, ranks):
    service = render({"pools": {"lm": {"device": device, "tensorParallel": 4}}})["RayService"]
    group = groups(service)["lm"]
    assert pools_of(service)["lm"].ranks == ranks
    assert custom_resources(group)["pool-lm"] == ranks
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"][limit] == 4


def image_and_shared_memory(group):
    pod = group["template"]["spec"]
    [volume] = [each for each in pod["volumes"] if each["name"] == "shared-memory"]
    return pod["containers"][0]["image"], volume["emptyDir"]["sizeLimit"]


@pytest.mark.parametrize(
    ("config", "own"), [({"engine": "vllm"}, {}), ({}, {"engine": "vllm", "device": "cuda"})]
)
def test_a_pool_on_vllm_gets_its_image_and_all_its_gpus_in_one_process(config, own):
    arguments = {"max_num_seqs": 4, "hf_overrides": {"camelCase": 1}}
    pool = own | {"tensorParallel": 2, "engineArgs": arguments}
    service = render({"config": config, "image": {"tag": "1"}, "pools": {"lm": pool}})["RayService"]
    lm, group = pools_of(service)["lm"], groups(service)["lm"]
    assert (lm.engine, lm.device, lm.engine_args) == ("vllm", "gpu", arguments)
    assert custom_resources(group)["pool-lm"] == lm.ranks == 1
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert image_and_shared_memory(group) == ("triptych:1-vllm", "8Gi")
    assert image_and_shared_memory(groups(service)["encoder"]) == ("triptych:1", "1Gi")


def test_each_model_inherits_the_engine_or_has_its_own():
    entry = {"model": "org/other", "pools": {"lm": {}}}
    own = {"key": "b", "model": "org/third", "config": {"engine": "triptych"}}
    values = {
        "config": {"engine": "vllm"},
        "image": {"tag": "1"},
        "vllm": {"image": {"repository": "mine", "tag": "2"}, "sharedMemory": "3Gi"},
        "models": [entry | {"key": "a"}, entry | own],
    }
    service = render(values)["RayService"]
    assert image_and_shared_memory(groups(service)["a-lm"]) == ("mine:2", "3Gi")
    assert image_and_shared_memory(groups(service)["b-lm"]) == ("triptych:1", "1Gi")
    engines = [model.engine for model in parse_config(user_config(service)).models]
    assert engines == ["vllm", "vllm", "triptych"]


def test_a_pool_whose_pods_have_a_gpu_computes_on_it():
    pool = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    assert pools_of(render({"pools": {"encoder": pool}})["RayService"])["encoder"].device == "gpu"


def test_rays_autoscaler_finds_a_group_for_each_pools_replica():
    """Ray's own parser reads the groups, and its own scheduler chooses among them."""
    pools = {
        "lm": None,
        "bare": {"role": "encoder"},
        "lm-gpu": {"role": "lm", "device": "gpu", "tensorParallel": 2},
        "trainium": {"role": "lm", "device": "neuron", "tensorParallel": 4},
    }
    service = render({"pools": pools})["RayService"]
    code = """
import json, sys
from ray.autoscaler._private.kuberay import autoscaling_config
from ray.autoscaler._private.resource_demand_scheduler import get_bin_pack_residual
from triptych.services.cluster.ray.placement import resource_demand
from triptych.services.config.validation import parse_config

cluster, config = json.load(sys.stdin)
types = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
fits = {}
for name, pool in parse_config(config).pools.items():
    demand = [resource_demand(pool)] * pool.ranks
    left = {n: get_bin_pack_residual([types[n]["resources"]], demand)[0] for n in types}
    fits[str(name)] = [n for n in types if not left[n]]
print(json.dumps(fits))
"""
    spec = service["spec"]["rayClusterConfig"]
    cluster = {"metadata": {"name": "demo", "namespace": "default"}, "spec": spec}
    fits = run(sys.executable, "-c", code, stdin=json.dumps([cluster, user_config(service)]))
    assert json.loads(fits) == {name: [name] for name in groups(service)}
    assert spec["autoscalerOptions"]["version"] == "v2"


def test_kuberay_and_the_shell_read_the_same_resources():
    limits = {"aws.amazon.com/neuroncore": "8"}
    pool = {"device": "neuron", "tensorParallel": 2, "resources": {"limits": limits}}
    group = groups(render({"pools": {"lm": pool}})["RayService"])["lm"]
    [word] = shlex.split(group["rayStartParams"]["resources"])
    assert custom_resources(group) == json.loads(word) == {"pool-lm": 1, "neuron_cores": 8}


def test_each_of_several_models_has_its_own_groups_and_keys():
    service = render({"model": "", "models": [EMBEDDER, SPEECH]})["RayService"]
    config = parse_config(user_config(service))
    assert list(groups(service)) == [
        "gateway",
        "store",
        "embedder-encoder",
        "audio-encoder",
        "audio-prefill",
    ]
    asked = {resource for pool in config.pools.values() for resource in pool.resources}
    assert asked == {f"pool-{name}" for name in groups(service)}
    models = {model.key: model for model in config.models}
    audio = models["audio"]
    assert (set(models), audio.limits.requests, audio.devices) == (
        {"audio", "embedder"},
        9,
        4,
    )
    assert pools_of(service)["audio.prefill"].can_swap_with(pools_of(service)["audio.decode"])
