import itertools

import pytest

from support.cluster import local_cluster, question
from support.simulation import UNITS, Simulation
from support.tiny import picture
from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.cluster.autoscaler import Autoscaler
from triptych.services.config.topology import Pool


def changes(sizes):
    return sum(a != b for a, b in itertools.pairwise(sizes))


@pytest.mark.parametrize("needed", [1.2, 12, 150])
async def test_a_steady_load_reaches_a_stable_size_and_idleness_empties_the_pool(needed):
    cluster = Simulation(
        {"encoder": {"min_replicas": 0, "max_replicas": 300}}, {"encoder": 0.5 + needed / 50}
    )
    rate = needed / UNITS / cluster.unit_seconds["encoder"]
    cluster.run(600, rate)
    steady = [sizes["encoder"] for sizes in cluster.run(900, rate)]
    assert needed <= min(steady)
    assert max(steady) <= 1.5 * needed + 2
    assert changes(steady) <= 4  # Arrivals are random, so a record burst may still move it.
    assert cluster.run(300, 0)[-1] == {"gateway": 1, "lm": 1, "encoder": 0}
    assert cluster.waiting == 0


async def test_pools_of_one_role_fill_in_order_after_the_fixed_ones():
    auto = {"role": "encoder", "min_replicas": 0}
    pools = {"fast": auto | {"max_replicas": 2}, "slow": auto | {"max_replicas": 50}, "encoder": {}}
    cluster = Simulation(pools, {"fast": 0.05, "slow": 1.0, "encoder": 0.1})
    assert cluster.run(200, 0.01)[-1].items() >= {"fast": 0, "slow": 0}.items()
    cluster.run(300, 5)
    assert cluster.sizes[-1]["fast"] == 2
    assert cluster.sizes[-1]["slow"] >= 5 * UNITS - 2 / 0.05 - 1 / 0.1


@pytest.mark.parametrize(
    ("gauges", "size"),
    [
        ({}, 1),
        ({"prefill_tokens_queued": 10_000}, 3),
        ({"requests_running": 9, "kv_blocks_used": 95}, 2),
        ({"requests_running": 9, "requests_decoding": 9, "token_seconds": 0.15}, 2),
        # More replicas would not help one request, however large or slow it is.
        (
            {
                "requests_running": 1,
                "requests_decoding": 1,
                "token_seconds": 9,
                "kv_blocks_used": 99,
            },
            1,
        ),
    ],
)
def test_an_lm_pool_follows_its_own_signals(gauges, size):
    scaler, pools = Autoscaler(), {"lm": Pool(role="lm", replicas="auto")}
    replicas = {"lm": [ReplicaStatus(parts=["lm"], gauges={"kv_blocks": 100} | gauges)]}
    sizes = [scaler.sizes(pools, {}, replicas, {"lm": 1}, now)["lm"] for now in range(20)]
    assert (sizes[0], sizes[-1]) == (1, size)


def test_a_new_autoscaler_holds_the_size_that_it_finds_and_a_pin_overrules_it():
    scaler, pools = Autoscaler(), {"lm": Pool(role="lm", max_replicas=9)}
    sizes = [scaler.sizes(pools, {}, {"lm": []}, {"lm": 7}, now)["lm"] for now in (0, 100, 121)]
    assert sizes == [7, 7, 1]
    assert scaler.sizes(pools, {"lm": 4}, {"lm": []}, {}, 122) == {"lm": 4}


def test_a_replica_with_an_encoder_reports_the_busy_time_of_both(vision_model):
    with local_cluster(vision_model, "epd") as cluster:
        cluster.generate(question(picture(0), max_tokens=1))
        cluster.assert_idle()
        replica = cluster.replica("lm")
        encoding, prefill = (service.load().busy_seconds for service in replica.services)
        assert encoding and prefill
        assert replica.status().gauges["busy_seconds"] == pytest.approx(encoding + prefill)


@pytest.mark.parametrize(("encoders", "size"), [(0, 3), (50, 1)])
def test_a_pool_with_an_encoder_grows_for_the_units_that_no_encoder_pool_can_take(encoders, size):
    scaler, pools = Autoscaler(), {"lm": Pool(role="lm", with_encoder=True, max_replicas=3)}
    if encoders:
        pools["encoder"] = Pool(role="encoder", max_replicas=encoders)
    replicas = {name: [ReplicaStatus(gauges={"unit_seconds": 0.5})] for name in pools}
    sizes = [scaler.sizes(pools, {}, replicas, {"lm": 1}, now, units=40) for now in range(20)]
    assert sizes[-1]["lm"] == size
