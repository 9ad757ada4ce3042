"""Pins, in a stand-in for Ray's key-value store and in the real one."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from support.processes import ROOT
from support.rays import ray_cluster
from triptych.services.cluster.ray import pins
from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.config.topology import Pool, PoolId

PREFILL = PoolId("", "prefill")
DECODE = PoolId("chat", "decode")
POOLS = {pool: Pool(role=pool.name, max_replicas=4) for pool in (PREFILL, DECODE)}
# Release 05627ec stored this under the pool's bare name, and 011760f under `pin-1/` and the name.
PIN = '{"size": 3, "over": {"replicas": null, "min_replicas": null, "max_replicas": 4}}'


class Store(dict):
    under = ClusterStore.under
    writes = 0

    def __setitem__(self, key, value):
        self.writes += 1
        super().__setitem__(key, value)


@pytest.fixture
def stores(monkeypatch):
    sections = defaultdict(Store)
    monkeypatch.setattr(pins, "ClusterStore", sections.__getitem__)
    return sections


def test_a_pin_of_two_pools_is_one_write(stores):
    reader = PinnedSizes()
    assert not reader.have_changed()
    PinnedSizes().put(POOLS, {"prefill": 1, "chat.decode": 3})
    assert reader.have_changed()
    assert reader.read(POOLS) == {PREFILL: 1, DECODE: 3}
    assert not reader.have_changed()
    assert stores[Section.SUPERVISOR].writes == 1


@pytest.mark.parametrize("bad", [{"decode": 1}, {"chat.decode": 5}])
def test_one_bad_size_pins_neither_pool(stores, bad):
    with pytest.raises(ValueError, match="decode"):
        PinnedSizes().put(POOLS, {"prefill": 2} | bad)
    assert not stores[Section.SUPERVISOR]


def test_a_later_pin_overrules_only_its_own_pool_and_records_do_not_pile_up(stores):
    PinnedSizes().put(POOLS, {"prefill": 1, "chat.decode": 3})
    for size in [2, 3, 4, "auto"] * 3:
        PinnedSizes().put(POOLS, {"prefill": size})
    assert PinnedSizes().read(POOLS) == {PREFILL: "auto", DECODE: 3}
    assert len(stores[Section.SUPERVISOR]) == 2


def test_gateways_that_pin_at_once_lose_no_pin(stores):
    PinnedSizes().put(POOLS, {"prefill": 2})
    unseen = stores.pop(Section.SUPERVISOR)
    PinnedSizes().put(POOLS, {"chat.decode": 3})
    stores[Section.SUPERVISOR].update(unseen)
    assert PinnedSizes().read(POOLS) == {PREFILL: 2, DECODE: 3}


def test_a_new_size_in_the_config_ends_that_pools_pins_for_good(stores):
    PinnedSizes().put(POOLS, {"prefill": 1, "chat.decode": 3})
    PinnedSizes().put(POOLS, {"prefill": 2})
    assert PinnedSizes().read(POOLS | {PREFILL: Pool(role="prefill")}) == {DECODE: 3}
    assert PinnedSizes().read(POOLS) == {DECODE: 3}


def test_version_2_opens(stores):
    sample = json.loads(Path(__file__).with_name("version-2.pins.json").read_text())
    stores[Section.SUPERVISOR].update({key: json.dumps(v).encode() for key, v in sample.items()})
    assert PinnedSizes().read(POOLS) == {PREFILL: "auto", DECODE: 3}


@pytest.mark.parametrize(
    ("section", "key"), [(Section.SHARED, "prefill"), (Section.SUPERVISOR, "pin-1/prefill")]
)
def test_a_pin_of_an_earlier_format_is_migrated_once(stores, section, key):
    reader = PinnedSizes()
    reader.put(POOLS, {"prefill": 1})
    reader.read(POOLS)
    stores[section][key] = PIN.encode()
    assert reader.read(POOLS) == PinnedSizes().read(POOLS) == {PREFILL: 3}
    assert key not in stores[section]
    reader.put(POOLS, {"prefill": 2})
    assert reader.read(POOLS) == {PREFILL: 2}


SCRIPT = f"""
import json
from ray.experimental.internal_kv import _internal_kv_list, _internal_kv_put
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.config.topology import Pool

def keys(namespace):
    return sorted(key.decode("latin1") for key in _internal_kv_list("", namespace=namespace))

for key, value in dict(encoder={PIN!r}, gone={PIN!r}, store="[1]", theirs=b"\\x80\\x04").items():
    _internal_kv_put(key, value, namespace="triptych")
_internal_kv_put(b"\\xff", "{{}}", namespace="triptych")
_internal_kv_put("pin-1/lm", {PIN!r}, namespace="triptych/supervisor")
pools = {{role: Pool(role=role, max_replicas=4) for role in ("encoder", "lm", "store", "gateway")}}
PinnedSizes().put(pools, {{"gateway": 2}})
read = [PinnedSizes().read(pools) for _ in range(2)]
PinnedSizes().clear()
print(json.dumps([*read, keys("triptych"), keys("triptych/supervisor")]))
"""


@pytest.mark.promise
def test_pins_of_the_release_are_read_from_a_real_ray_and_other_programs_keys_stay(tmp_path):
    with ray_cluster(tmp_path) as ray:
        first, second, shared, own = json.loads(ray.python(SCRIPT))
    assert first == second == {"encoder": 3, "lm": 3, "gateway": 2}
    assert (shared, own) == (["store", "theirs", "\xff"], [])


def test_one_file_calls_the_private_api():
    files = [f.name for f in (ROOT / "services").rglob("*.py") if "internal_kv" in f.read_text()]
    assert files == ["cluster_store.py"]
