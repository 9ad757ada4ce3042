"""Which changes to the chart's values make KubeRay swap the Ray cluster."""

import itertools

import pytest

from support.chart import EMBEDDER, SPEECH, render, user_config
from support.kuberay import needs_swap


def swaps(before, after):
    return needs_swap(render(before)["RayService"], render(after)["RayService"])


@pytest.mark.parametrize("place", ["head", "pool"])
def test_kuberay_sees_a_change_to_tolerations_alone(place):
    def rendered(*keys):
        pod = {"tolerations": [{"key": key, "operator": "Exists"} for key in keys]}
        return render({"head": pod} if place == "head" else {"pools": {"lm": pod}})["RayService"]

    assert needs_swap(rendered(), rendered("spot"))
    assert needs_swap(rendered("spot"), rendered("gpu"))


def test_values_that_an_upgrade_reuses_may_lack_the_newer_ones():
    newer = ("vllm", "tenants", "state", "swapId", "ingress", "routes")
    monitor = {"enabled": True, "usage": None, "alerts": None}
    values = dict.fromkeys(newer) | {"serviceMonitor": monitor, "tls": {"serverName": None}}
    assert not needs_swap(render()["RayService"], render(values)["RayService"])


def test_adding_changing_and_disabling_a_model_cause_no_swap():
    steps = [
        [],
        [EMBEDDER],
        [EMBEDDER, SPEECH],
        [EMBEDDER | {"model": "a/newer"}, SPEECH],
        [EMBEDDER | {"enabled": False}, SPEECH],
    ]
    services = [render({"models": models})["RayService"] for models in steps]
    assert not any(itertools.starmap(needs_swap, itertools.pairwise(services)))
    assert list(user_config(services[-1])["models"]) == ["audio"]


@pytest.mark.parametrize("name", ["aaa", "zzz"])
def test_whether_a_change_causes_a_swap_does_not_depend_on_a_pools_name(name):
    pool = {name: {"role": "encoder"}}
    assert swaps({}, {"pools": pool})
    wider = EMBEDDER | {"pools": EMBEDDER["pools"] | pool}
    assert swaps({"models": [EMBEDDER]}, {"models": [wider]})
    no_store = {"pools": {"encoder": None, name: {"role": "lm"}}}
    assert not swaps(no_store, no_store | {"models": [SPEECH]})
    assert not swaps({"pools": pool, "config": {"ec": "valkey://cache"}}, {"pools": pool})


def test_a_new_swap_id_causes_a_swap():
    assert swaps({}, {"swapId": 1800000000})
    assert swaps({"swapId": 1800000000}, {"swapId": 1800000001})
