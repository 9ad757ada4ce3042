"""Pins in the key-value store of a real Ray."""

import json

import pytest

from support.processes import ROOT
from support.rays import ray_cluster

# As 0.1.0 stored it, under the pool's bare name; `pin-1/` keys have the same value.
PIN = '{"size": 3, "over": {"replicas": null, "min_replicas": null, "max_replicas": 4}}'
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


@pytest.mark.slow
def test_pins_of_the_release_are_read_and_other_keys_are_left_alone(tmp_path):
    with ray_cluster(tmp_path) as ray:
        first, second, shared, own = json.loads(ray.python(SCRIPT))
    assert first == second == {"encoder": 3, "lm": 3, "gateway": 2}
    assert (shared, own) == (["store", "theirs", "\xff"], [])


def test_one_file_calls_the_private_api():
    files = [f.name for f in (ROOT / "services").rglob("*.py") if "internal_kv" in f.read_text()]
    assert files == ["cluster_store.py"]
