import random

import pytest

from support.simulation import random_prefix, report
from triptych.protos.internal import lm_pb2
from triptych.services.gateway.routing.cache_index import (
    ANYWHERE,
    COMPUTED,
    PENDING,
    POOL,
    CacheIndex,
    Prefix,
)
from triptych.services.gateway.routing.cache_watch import (
    MAX_KEYS,
    MAX_REPORTS_PER_SECOND,
    CacheWatcher,
    watch_request,
)
from triptych.services.lm_protocol.block_hashes import block_key


def index_of(capacity=100):
    index = CacheIndex()
    index.capacity = capacity
    return index


def test_the_index_follows_each_tier_through_random_reports():
    rng = random.Random(0)
    index = index_of()
    held = {"pool": set(), "host": set(), "folder": set()}
    for _ in range(500):
        tier = rng.choice(list(held))
        keys = set(rng.sample(range(40), 8))
        index.take_report(report(**{tier: keys & held[tier]}, lost=True))
        index.take_report(report(**{tier: keys - held[tier]}))
        held[tier] ^= keys
        anywhere = set().union(*held.values())
        assert {key for key in range(40) if index.has(key, POOL)} == held["pool"]
        assert {key for key in range(40) if index.has(key, COMPUTED)} == anywhere
        assert len(index) == len(anywhere)
    index.take_report(lm_pb2.CacheReport(reset=True))
    assert not len(index)


def test_a_guess_ends_with_the_report_that_confirms_it():
    index = index_of()
    prefix = random_prefix(random.Random(0), 10)
    index.expect(prefix, PENDING)
    assert (index.count_blocks(prefix, ANYWHERE), index.count_blocks(prefix, COMPUTED)) == (10, 0)
    index.take_report(report(pool=prefix.keys))
    index.expect(prefix, POOL)
    index.take_report(report(pool=prefix.keys[4:], lost=True))
    assert (index.count_blocks(prefix, ANYWHERE), len(index)) == (4, 4)


def test_a_guess_that_no_report_names_lasts_one_whole_period():
    rng = random.Random(0)
    index = index_of()
    index.take_report(lm_pb2.CacheReport(reset=True))
    evicted, renewed, confirmed, queued = prefixes = [random_prefix(rng, 10) for _ in range(4)]

    def held(places):
        return [index.count_blocks(prefix, places) for prefix in prefixes]

    index.expect(evicted, PENDING)
    for prefix in prefixes:
        index.expect(prefix, POOL)
    index.expect(queued, PENDING)
    index.expire()
    assert held(POOL) == [10, 10, 10, 10]
    index.expect(renewed, POOL)
    index.take_report(report(pool=confirmed.keys))
    index.expire()
    assert (held(POOL), held(ANYWHERE)) == ([0, 10, 10, 0], [0, 10, 10, 10])
    index.cancel(queued)
    index.expire()
    assert (held(ANYWHERE), len(index)) == ([0, 0, 10, 0], 10)


def test_with_no_reports_the_guess_keeps_the_latest_prefixes_that_fit_the_pool():
    rng = random.Random(0)
    index = index_of(capacity=25)
    prefixes = [random_prefix(rng, 10) for _ in range(4)]
    for prefix in prefixes:
        index.expect(prefix, POOL)
    index.expect(prefixes[-1], PENDING)
    index.cancel(prefixes[-1])
    index.expire()
    index.expire()
    assert [index.count_blocks(prefix, POOL) for prefix in prefixes] == [0, 5, 10, 10]


def test_sampled_keys_never_understate_a_prefix_that_they_show():
    rng = random.Random(0)
    hashes = [rng.randbytes(32) for _ in range(200)]
    prefix = Prefix.of(hashes, one_in=8)
    for held in range(201):
        index = index_of()
        keys = [key for key in map(block_key, hashes[:held]) if key % 8 == 0]
        index.take_report(report(host=keys))
        found = index.count_blocks(prefix, COMPUTED)
        assert held <= found <= 200 if keys else found == 0
        assert all(block_key(each) % 8 for each in hashes[held:found])


@pytest.mark.parametrize("replicas", [0, 2, 16, 17, 100, 1000])
def test_reports_are_bounded_in_keys_and_in_rate_for_any_cluster(replicas):
    watcher = CacheWatcher(prefix_cache=True)
    watcher.resize(replicas)
    request = watch_request(watcher.scale)
    assert replicas * request.max_keys <= MAX_KEYS
    assert replicas / request.interval_seconds <= MAX_REPORTS_PER_SECOND
    assert (request.one_in == 1) == (replicas <= 16)
    assert watcher.prefix([]).one_in == request.one_in


def test_a_cluster_that_hovers_at_one_size_keeps_its_watches():
    watcher = CacheWatcher(prefix_cache=True)
    scales = []
    for replicas in (64, 65, 64, 65, 33, 32):
        watcher.resize(replicas)
        scales.append(watcher.scale)
    assert scales == [64, 128, 128, 128, 128, 32]
