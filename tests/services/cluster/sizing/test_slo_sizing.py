"""Sizing by an SLO and within a budget of devices, on a simulated cluster."""

import itertools

import pytest

from support.profiles import SHIFTING_SLO, sample_profile, shifting_traffic, sped_up
from support.rebalancing import TICK_SECONDS, Supervised, config_for, fixed_goodput, splits, verdict
from triptych.services.cluster.rollout import ReplicaView, role_switches, within_budget
from triptych.services.cluster.sizing import slo_needs
from triptych.services.config.topology import Pool
from triptych.services.planning.traffic import Traffic, shapes_for

PROFILE = sample_profile()
MIXED = shapes_for(300, 60, 1, 0, PROFILE.files["low"])


def late_attainment(supervised):
    last = supervised.requests[-300:]
    return sum(verdict(request, SHIFTING_SLO) == "met" for request in last) / len(last)


def changes(history):
    return len(list(itertools.groupby(history))) - 1


def test_pools_grow_to_keep_the_slo_with_little_to_spare_and_shrink_again():
    supervised = Supervised(PROFILE, config_for(SHIFTING_SLO), (1, 1, 1))
    supervised.run([Traffic(2, MIXED)], 700)
    busy_encoders = 2 * PROFILE.encoder.costs.seconds([64])
    assert late_attainment(supervised) >= 0.9
    assert busy_encoders < supervised.history[-1][0] < 2 * busy_encoders
    supervised.cluster.clock.run_until(1500)
    assert supervised.history[-1] == (1, 1, 1)


@pytest.mark.parametrize("corrects", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_misses_correct_a_cost_model_that_is_too_hopeful(corrects, monkeypatch):
    if not corrects:
        monkeypatch.setattr(slo_needs, "MOST_CORRECTION", 1)
    hopeful = sped_up(PROFILE, lm=2.5)
    supervised = Supervised(PROFILE, config_for(SHIFTING_SLO), (1, 1, 1), steps_of=hopeful)
    supervised.run([Traffic(3, shapes_for(30, 300, 0, 0, None))], 700)
    assert (late_attainment(supervised) >= 0.9) == corrects
    assert max(decode for _, _, decode in supervised.history) <= 6


def test_a_steady_load_moves_no_device_once_it_is_split():
    supervised = Supervised(PROFILE, config_for(SHIFTING_SLO, 9), (3, 3, 3))
    supervised.run([Traffic(2, MIXED)], 700)
    assert late_attainment(supervised) >= 0.9
    assert changes(supervised.history[200 // TICK_SECONDS :]) == 0


@pytest.mark.slow
def test_rebalancing_beats_every_fixed_split():
    phases = shifting_traffic(PROFILE, 8)
    best, split = max((fixed_goodput(PROFILE, s, phases, 900, SHIFTING_SLO), s) for s in splits(8))
    supervised = Supervised(PROFILE, config_for(SHIFTING_SLO, 8), split)
    assert supervised.run(phases, 900) >= 1.4 * best
    assert {sum(sizes) for sizes in supervised.history} == {8}


POOLS = {
    "encoder": Pool(role="encoder", min_replicas=0, max_replicas=5),
    "prefill": Pool(role="prefill", max_replicas=20, tensor_parallel=2),
    "decode": Pool(role="decode", max_replicas=20, tensor_parallel=2),
}


def views(*pools, **state):
    own = {"current": True, "model": "", "ready": True} | state
    return [
        ReplicaView(f"{pool}-{n}", pool, POOLS[pool].role, **own) for n, pool in enumerate(pools)
    ]


def test_only_ready_replicas_switch_and_only_between_pools_that_are_alike():
    sizes = {"encoder": 2, "prefill": 1, "decode": 2}
    replicas = views("prefill", "prefill", "prefill", "decode", "encoder")
    assert role_switches(replicas, POOLS, sizes) == {"prefill-0": "decode"}
    assert role_switches(views("prefill", "prefill", ready=False), POOLS, sizes) == {}
    unlike = POOLS | {"decode": POOLS["decode"].model_copy(update={"kv_cache_mb": 9})}
    assert role_switches(replicas, unlike, sizes) == {}


def test_a_replica_starts_only_once_the_one_that_gave_its_devices_has_gone():
    sizes, staying = {"encoder": 2, "prefill": 1, "decode": 1}, views("prefill", "decode")
    draining = views("decode", retiring=True)
    assert within_budget(["encoder"] * 2, staying + draining, POOLS, sizes, 6) == []
    assert within_budget(["encoder"] * 2, staying, POOLS, sizes, 6) == ["encoder"] * 2
