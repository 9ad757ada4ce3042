"""What allocation and the stabiliser promise, whatever the needs."""

from hypothesis import given
from hypothesis import strategies as st

from triptych.protos.v1.admin_pb2 import ReplicaLoad
from triptych.services.cluster.sizing.allocation import allocate
from triptych.services.cluster.sizing.observation import Need, Observation, ObservedPool
from triptych.services.cluster.sizing.stabiliser import Stabiliser
from triptych.services.config.topology import Pool

POOLS = {
    "encoder": Pool(role="encoder", min_replicas=0, max_replicas=5),
    "prefill": Pool(role="prefill", max_replicas=20, tensor_parallel=2),
    "decode": Pool(role="decode", max_replicas=20, tensor_parallel=2),
}
NEEDS = st.fixed_dictionaries(dict.fromkeys(POOLS, st.floats(0, 12)))
PERIODS = st.lists(st.tuples(NEEDS, st.integers(1, 12)), max_size=12)


def as_needs(replicas):
    return {name: Need(need, "load", "") for name, need in replicas.items()}


def ticks(periods, devices=None):
    """Yields each tick's time, allocations and sizes. Replicas are ready at once."""
    stabiliser, sizes = Stabiliser(), dict.fromkeys(POOLS, 0)
    for tick, needs in enumerate(needs for needs, count in periods for _ in range(count)):
        loads = {name: dict.fromkeys(range(size), ReplicaLoad()) for name, size in sizes.items()}
        pools = {name: ObservedPool(pool, loads[name]) for name, pool in POOLS.items()}
        observed = Observation(4 * tick, pools, devices)
        allocations = allocate(observed, as_needs(needs), sizes, stabiliser.protected(observed))
        sizes = stabiliser.sizes(observed, allocations)
        yield observed.now, allocations, sizes


@given(st.none() | st.integers(5, 24), PERIODS)
def test_a_size_lies_within_its_bounds_and_between_the_present_and_the_target(devices, periods):
    for _, allocations, sizes in ticks(periods, devices):
        for name, pool in POOLS.items():
            low, high = sorted((allocations[name].present, allocations[name].target))
            assert pool.bounds[0] <= low <= sizes[name] <= high <= pool.bounds[1]


@given(st.integers(5, 24), PERIODS)
def test_the_budget_holds_and_no_gain_is_soon_taken_back(devices, periods):
    before, gained_at = None, {}
    for now, _, sizes in ticks(periods, devices):
        assert devices - 1 <= sum(sizes[n] * p.tensor_parallel for n, p in POOLS.items()) <= devices
        for name in before or ():
            if sizes[name] > before[name]:
                gained_at[name] = now
            elif sizes[name] < before[name]:
                assert now >= gained_at.get(name, -120) + 120
        before = sizes


def test_a_pinned_pool_takes_its_devices_first_and_a_protected_one_keeps_its_own():
    pools = {name: ObservedPool(pool, {}) for name, pool in POOLS.items()}
    pools["encoder"] = ObservedPool(POOLS["encoder"], {}, pin=4)
    needs = as_needs({"encoder": 0, "prefill": 1, "decode": 9})
    sizes = {"encoder": 4, "prefill": 3, "decode": 1}

    def targets(protected):
        allocations = allocate(Observation(0, pools, devices=12), needs, sizes, protected)
        return [(own.target, own.need.cause) for own in allocations.values()]

    assert targets(protected=[]) == [(4, "pin"), (1, "devices"), (3, "devices")]
    assert targets(protected=["prefill"]) == [(4, "pin"), (3, "devices"), (1, "devices")]
