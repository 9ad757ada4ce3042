import itertools

import pytest

from support.cluster import local_cluster, question
from support.simulation import UNITS, Simulation
from support.tiny import picture
from triptych.protos.v1.admin_pb2 import EncoderLoad, GatewayLoad, LmLoad, ReplicaLoad
from triptych.services.cluster.sizing.autoscaler import PLAN_SECONDS, Autoscaler
from triptych.services.cluster.sizing.changes import SizeChanges
from triptych.services.cluster.sizing.observation import Need, Observation, ObservedPool
from triptych.services.cluster.sizing.slo_needs import SloNeeds
from triptych.services.config.settings import Slo
from triptych.services.config.topology import Pool, PoolId, Scaling

LM = PoolId("chat", "lm")
ENCODER = PoolId("chat", "encoder")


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
    assert cluster.run(300, 0)[-1] == {"encoder": 0}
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
    ("figures", "size"),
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
def test_an_lm_pool_follows_its_own_signals(figures, size):
    scaler = Autoscaler(SizeChanges())
    loads = {"lm-0": ReplicaLoad(lm=LmLoad(kv_blocks=100, **figures))}
    pools = {LM: ObservedPool(Pool(role="lm", replicas="auto"), loads, existing=1)}
    sizes = [scaler.sizes(Observation(now, pools))[LM] for now in range(20)]
    assert (sizes[0], sizes[-1]) == (1, size)


def test_a_gateway_pool_follows_its_requests():
    scaler, gateway = Autoscaler(SizeChanges()), PoolId("", "gateway")
    loads = {"gateway-0": ReplicaLoad(gateway=GatewayLoad(requests_running=600))}
    pools = {gateway: ObservedPool(Pool(role="gateway", max_replicas=9), loads, existing=1)}
    assert [scaler.sizes(Observation(now, pools))[gateway] for now in range(5)] == [1, 1, 1, 3, 3]


def test_a_new_autoscaler_holds_the_size_that_it_finds_and_a_pin_overrules_it():
    record = SizeChanges()
    scaler, pool = Autoscaler(record), Pool(role="lm", max_replicas=9)
    pools = {
        LM: ObservedPool(pool, {}, existing=7),
        ENCODER: ObservedPool(Pool(role="encoder"), {}),
    }
    assert [scaler.sizes(Observation(now, pools))[LM] for now in (0, 100, 121)] == [7, 7, 1]
    assert scaler.sizes(Observation(122, {LM: ObservedPool(pool, {}, pin=4)})) == {LM: 4}
    # The encoder pool's first size is no change, since it had no replicas.
    recorded = [(c.pool, c.before, c.after, c.cause) for c in record.latest]
    assert recorded == [("chat.lm", 1, 4, "pin"), ("chat.lm", 7, 1, "load")]
    assert record.counts[LM] == {"pin": 1, "load": 1}


def test_a_replica_with_an_encoder_reports_the_busy_time_of_both(vision_model):
    with local_cluster(vision_model, "epd") as cluster:
        cluster.generate(question(picture(0), max_tokens=1))
        cluster.assert_idle()
        replica = cluster.replica("lm")
        encoding, prefill = (service.load().busy_seconds for service in replica.services)
        assert encoding and prefill
        assert cluster.gauge("busy_seconds") == pytest.approx(encoding + prefill)


@pytest.mark.parametrize(("encoders", "size"), [(0, 3), (50, 1)])
def test_a_pool_with_an_encoder_grows_for_the_units_that_no_encoder_pool_can_take(encoders, size):
    scaler = Autoscaler(SizeChanges())
    loads = {"replica": ReplicaLoad(encoder=EncoderLoad(unit_seconds=0.5))}
    pools = {LM: ObservedPool(Pool(role="lm", with_encoder=True, max_replicas=3), loads, 1)}
    if encoders:
        pools[ENCODER] = ObservedPool(Pool(role="encoder", max_replicas=encoders), loads)
    sizes = [scaler.sizes(Observation(now, pools, units_queued=40)) for now in range(20)]
    assert sizes[-1][LM] == size


def with_slo(now, pools, **fields):
    return Observation(now, pools, slo=Slo(ttft_seconds=1), **{"requests": [[]]} | fields)


@pytest.mark.parametrize("devices", [None, 3])
def test_a_planner_that_fails_leaves_the_pools_as_they_are_until_it_works(monkeypatch, devices):
    def tick(index):
        return scaler.sizes(with_slo(index * PLAN_SECONDS, pools, devices=devices))

    monkeypatch.setattr(SloNeeds, "estimate", lambda *_: {LM: Need(1 / divisor, "slo", "a test")})
    record, eager = SizeChanges(), Scaling(grow_after_seconds=0, shrink_after_seconds=0)
    scaler = Autoscaler(record)
    pools = {LM: ObservedPool(Pool(role="lm", max_replicas=9, scaling=eager), {}, existing=3)}

    divisor = 0
    assert [tick(index) for index in range(3)] == [{LM: 3}] * 3
    assert "ZeroDivisionError" in scaler.planner_failure
    assert not record.latest

    divisor = 0.25
    assert tick(3) == {LM: devices or 4}
    assert not scaler.planner_failure
    assert [(c.cause, c.reason) for c in record.latest] == ([] if devices else [("slo", "a test")])


def test_an_empty_pool_wakes_between_two_plans(monkeypatch):
    monkeypatch.setattr(SloNeeds, "estimate", lambda *_: {ENCODER: Need(0, "slo", "no traffic")})
    scaler = Autoscaler(SizeChanges())
    pools = {ENCODER: ObservedPool(Pool(role="encoder", min_replicas=0), {})}
    assert scaler.sizes(with_slo(0, pools)) == {ENCODER: 0}
    assert scaler.sizes(with_slo(1, pools, units_queued=500)) == {ENCODER: 1}
    assert scaler.planned_at == 0
