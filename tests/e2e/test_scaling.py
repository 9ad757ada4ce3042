"""One cluster on a local Ray, made larger and smaller while it serves."""

import grpc
import httpx
import psutil
import pytest
import yaml

from support.cluster import eventually, question, tokens_of
from support.load import answers, under_load
from support.processes import is_alive, served, triptych
from support.tiny import picture
from triptych.protos.v1 import admin_pb2

pytestmark = pytest.mark.promise

# The tiny model encodes a unit in about a millisecond.
EAGER = {"queue_seconds": 0.0001, "grow_after_seconds": 0, "shrink_after_seconds": 8}
POOLS = {
    "gateway": {"replicas": 2},
    "store": {"replicas": 2},
    "encoder": {"replicas": 1, "min_replicas": 0, "max_replicas": 3, "scaling": EAGER},
    "lm": {"max_replicas": 2, "scaling": {"token_seconds": 60}},  # A busy host slows its tokens.
}


@pytest.fixture(scope="module")
def cluster(vision_model, tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "cluster.yaml"
    file.write_text(yaml.safe_dump({"version": 1, "log_requests": False, "pools": POOLS}))
    with served(vision_model, "--config", file) as cluster:
        yield cluster


def pids(cluster, *pools):
    return {r.pid for r in cluster.status().replicas if r.pool in pools}


def pool(cluster, name):
    return next(pool for pool in cluster.status().pools if pool.name == name)


def scale(cluster, name, size):
    result = triptych("scale", name, size, "--address", cluster.address)
    assert result.returncode == 0, result.stderr


def test_both_gateways_and_both_shards_work(cluster):
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 1}
    for _ in range(30):  # A connection each.
        httpx.post(f"{cluster.url}/v1/chat/completions", json=body).raise_for_status()
    recent = (httpx.get(f"{cluster.url}/admin/status").json()["recent"] for _ in range(30))
    assert len({requests[0]["stages"][0][1] for requests in recent}) == 2
    answers(cluster)
    stores = [r for r in cluster.status().replicas if r.role == "store"]
    assert [store.gauges["entries"] > 0 for store in stores] == [True, True]
    printed, _ = triptych("status", "--address", cluster.address).stdout.split("Usage of")
    assert [printed.count(word) for word in ("running", "entries", "units", "KV")] == [3, 2, 1, 1]


def test_growing_and_shrinking_under_load_fails_no_request(cluster):
    expected, others = answers(cluster), pids(cluster, "gateway", "lm")
    [first] = pids(cluster, "encoder")
    with under_load(cluster) as results:
        scale(cluster, "encoder", 3)
        assert first in pids(cluster, "encoder")
        encoders = lambda: [r for r in cluster.status().replicas if r.pool == "encoder"]  # noqa: E731
        eventually(lambda: sum(r.gauges.get("units_encoded", 0) > 0 for r in encoders()) > 1)
        scale(cluster, "store", 1)
        scale(cluster, "encoder", 1)
    assert (len(pids(cluster, "encoder")), pids(cluster, "gateway", "lm")) == (1, others)
    assert results
    assert all(tokens == expected[prompt] for prompt, tokens in results)


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("encoders", {"replicas": 2}, "there are encoder, gateway, lm, store"),
        ("encoder", {"replicas": 4}, "above its max_replicas, 3"),
        ("lm", {"replicas": 0}, "only an encoder pool"),
        ("store", {"auto": True}, "no signal"),
        ("lm", {}, "set replicas"),
    ],
)
def test_an_impossible_size_is_refused(cluster, name, size, cause):
    with pytest.raises(grpc.RpcError, match=cause) as raised:
        cluster.admin.Scale(admin_pb2.ScaleRequest(pool=name, **size))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_encoders_go_to_zero_and_a_burst_grows_only_them(cluster):
    scale(cluster, "encoder", "auto")
    eventually(lambda: not pids(cluster, "encoder"))
    assert httpx.get(f"{cluster.url}/health/ready").is_success
    assert len(tokens_of(cluster.generate(question("Text needs none")))) == 12
    calls = [cluster.generate.future(question(picture(500 + n))) for n in range(20)]
    eventually(lambda: pool(cluster, "encoder").target > 1)
    assert all(len(tokens_of(call.result())) == 12 for call in calls)
    assert [pool(cluster, name).target for name in ("lm", "gateway")] == [1, 2]
    eventually(lambda: not pids(cluster, "encoder"), 120)


def test_a_frozen_replica_is_replaced(cluster):
    [frozen] = pids(cluster, "lm")
    process = psutil.Process(frozen)
    process.suspend()
    assert len(tokens_of(cluster.generate(question("Still there?")))) == 12
    assert frozen not in pids(cluster, "lm")
    eventually(lambda: not is_alive(process))
