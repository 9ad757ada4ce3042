"""A real `ray up` of the on-premise file, over SSH, to a head and two workers."""

import contextlib
import os
import re
import shutil
import subprocess
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import yaml

from support import hosts
from support.adapters import write_adapter
from support.checkout import SECRET, WHEEL, copy_checkout, make_wheel, plant_secrets
from support.cluster import Client, chat, eventually, question, tokens_of
from support.load import under_load
from support.processes import ROOT, background, program, triptych
from support.rays import RAY
from support.reference import assert_matches
from support.tiny import picture
from triptych.runners.backends.cpu.library import usable_variants
from triptych.services.cli.connection import credentials
from triptych.services.runtime.keys import API_KEY

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1800)]

POOLS = {
    "prefill": {"resources": {"large-memory": 1}},
    "encoder": {"resources": {"GPU": 1}, "device": "cpu"},  # The host only declares one.
    "decode": {"resources": {"neuron_cores": 1}},
}
# Longer than the minute for which Ray's workers wait for their head by default.
OUTAGE_SECONDS = 80
CHANGE = b"# Changed.\n"


@pytest.fixture(scope="module", autouse=True)
def network():
    hosts.make_network()


@pytest.fixture(scope="module")
def checkout(network):
    """An operator's checkout, with its secrets, after `make wheel`."""
    folder = copy_checkout(hosts.FOLDER / "checkout")
    plant_secrets(folder)
    make_wheel(folder)
    return folder


class Site:
    """An operator's laptop, and hosts by name with their resources. The first is the head."""

    def __init__(self, stack, checkout, name, first_address, resources, model, **config):
        self._laptop = laptop = hosts.FOLDER / f"{name}-laptop"
        self.checkout = shutil.copytree(checkout, laptop / "checkout", symlinks=True)
        own = {"model": str(shutil.copytree(model, laptop / "model")), "precision": "float32"}
        shipped = yaml.safe_load((ROOT / "deploy/ray/triptych.yaml").read_text())
        (laptop / "triptych.yaml").write_text(yaml.safe_dump(shipped | own | config))
        self.addresses = {host: f"10.77.0.{n}" for n, host in enumerate(resources, first_address)}
        self.homes = {
            host: hosts.make_host(f"{name[0]}-{host}", address, resources[host])
            for host, address in self.addresses.items()
        }
        self._power = {host: stack.enter_context(contextlib.ExitStack()) for host in resources}
        for host in resources:
            self.power_on(host)

        head, *workers = self.addresses.values()
        self.cluster = cluster = yaml.safe_load((ROOT / "deploy/ray/on-premise.yaml").read_text())
        cluster["cluster_name"] = name
        cluster["provider"] |= {"head_ip": head, "worker_ips": workers}
        cluster["auth"] = {"ssh_user": "root", "ssh_private_key": str(hosts.FOLDER / "key")}
        cluster["file_mounts"]["~/triptych/triptych.yaml"] = str(laptop / "triptych.yaml")

    def power_on(self, host):
        self._power[host].enter_context(hosts.powered(self.homes[host].name, self.addresses[host]))

    def power_off(self, host):
        self._power[host].close()

    def files(self, pattern):
        """The contents of the files on each host that match a pattern under its home."""
        return [
            [path.read_bytes() for path in home.glob(pattern) if path.is_file()]
            for home in self.homes.values()
        ]

    def ray(self, command):
        (file := self._laptop / "cluster.yaml").write_text(yaml.safe_dump(self.cluster))
        environment = os.environ | hosts.environment() | {"HOME": str(self._laptop)}
        result = subprocess.run(
            [RAY, command, "-y", file],
            cwd=self.checkout,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    def up(self, monkeypatch):
        """Returns a client of the gateway that `ray up` prints, and takes the head's keys."""
        [address] = re.findall(r"gRPC +([\d.]+:\d+)", self.ray("up"))
        keys = (next(iter(self.homes.values())) / "triptych/keys").read_text()
        for name, key in re.findall(r"(\w+)=(\w+)", keys):
            monkeypatch.setenv(name, key)
        return Client(address, 8000)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def change_the_code(wheel):
    """Makes a later build of the same version, without compiling the kernels again."""
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["triptych/services/__init__.py"] += CHANGE
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def test_ray_up_installs_upgrades_and_rolls_back_three_hosts(
    stack, checkout, vision_model, reference, monkeypatch
):
    resources = {name: pool["resources"] for name, pool in POOLS.items()}
    config = {"pools": POOLS, "upgrade": "in-place"}
    site = Site(stack, checkout, "three", 10, resources, vision_model, **config)
    client, turns = site.up(monkeypatch), [("user", [picture(1), "What?"])]
    assert client.address == f"{site.addresses['prefill']}:50051"
    response = client.generate(chat(turns, logprobs=True), metadata=credentials(API_KEY))
    assert_matches(response, reference.greedy(turns, 12))
    nodes = {replica.id: replica.node for replica in client.status().replicas}
    ran = {stage.name: nodes[stage.replica] for stage in response.stages}
    assert [ran[stage] for stage in ("encode", "prefill", "decode")] == [
        site.homes[pool].name for pool in ("encoder", "prefill", "decode")
    ]

    assert not any(SECRET in content for files in site.files("**/*") for content in files)
    assert (site.homes["prefill"] / "triptych/state").is_dir()
    kernels = {replica.kernels for replica in client.status().replicas if replica.parts}
    assert kernels == {usable_variants()[0]}  # Though no host has a compiler.

    def up_under_load():
        """Returns how many replicas were kept, and whether each host has the changed code."""
        before = {replica.id for replica in client.status().replicas}
        with under_load(client):
            site.ray("up")
        kept = before & {replica.id for replica in client.status().replicas}
        installed = site.files("triptych/env/lib/*/site-packages/triptych/services/__init__.py")
        return len(kept), [content.endswith(CHANGE) for [content] in installed]

    assert up_under_load() == (len(nodes), [False] * 3)
    change_the_code(site.checkout / WHEEL)
    assert up_under_load() == (0, [True] * 3)
    shutil.copy2(checkout / WHEEL, site.checkout / WHEEL)  # With its earlier date.
    assert up_under_load() == (0, [False] * 3)
    site.ray("down")


def keep_the_heads_state_in_valkey(cluster, address, password):
    """Makes the edits that docs/reference/clusters.md gives."""
    for key, start, edited in (
        (
            "head_start_ray_commands",
            "ray start --head",
            f"RAY_REDIS_ADDRESS={address} ray start --head --redis-password={password}",
        ),
        (
            "worker_start_ray_commands",
            "ray start",
            "RAY_gcs_rpc_server_reconnect_timeout_s=3600 ray start",
        ),
    ):
        assert "".join(cluster[key]).count(start) == 1
        cluster[key] = [command.replace(start, edited) for command in cluster[key]]


@contextlib.contextmanager
def streaming(client, requests):
    """Streams each request again and again, with no retry. Yields each one's list of answers."""
    answers, done = [[] for _ in requests], threading.Event()

    def repeat(request, answered):
        while not done.is_set():
            events = client.stream(request, timeout=200, metadata=credentials(API_KEY))
            answered.append([t for e in events for c in e.choices for t in c.token_ids])

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(repeat, *pair) for pair in zip(requests, answers, strict=True)]
        try:
            yield answers
        finally:
            done.set()
        for streams in clients:
            streams.result()


def test_streams_pins_and_adapters_outlive_the_head(
    stack, checkout, vision_model, reference, monkeypatch, tmp_path
):
    options = ("--bind", hosts.BRIDGE, "--save", "", "--requirepass", "secret")
    valkey = stack.enter_context(background(*options, command=program("valkey-server")))
    eventually(lambda: "Ready to accept" in valkey.output())
    resources = {"head": {}, "front": {"front": 8}, "back": {"back": 8}}
    front, back = {"resources": {"front": 1}}, {"resources": {"back": 1}}
    pools = {"gateway": front, "store": front, "encoder": back, "lm": back}
    site = Site(stack, checkout, "lasting", 30, resources, vision_model, pools=pools, state=None)
    keep_the_heads_state_in_valkey(site.cluster, f"{hosts.BRIDGE}:6379", "secret")
    client = site.up(monkeypatch)

    def command(*arguments):
        result = triptych(*arguments, "--address", client.address)
        assert result.returncode == 0, result.stderr

    def replicas():
        return {r.id: r.pool for r in client.status().replicas if r.state == "ready"}

    def answer(request):
        return tokens_of(client.generate(request, timeout=200, metadata=credentials(API_KEY)))

    write_adapter(reference, adapter := tmp_path / "adapter", ["v_proj"])
    command("adapter", "load", "tuned", adapter)
    shutil.rmtree(adapter)
    command("scale", "store", 2)
    requests = [question(picture(1), "Go", max_tokens=200) for _ in range(2)]
    requests[1].model = "tuned"
    expected, before = list(map(answer, requests)), replicas()
    assert expected[0] != expected[1]

    with under_load(client), streaming(client, requests) as answers:
        eventually(lambda: all(answers))
        site.power_off("head")
        time.sleep(OUTAGE_SECONDS)
        counts = list(map(len, answers))
        eventually(lambda: all(len(a) > n for a, n in zip(answers, counts, strict=True)))
        site.power_on("head")
        site.ray("up")
    assert all(tokens == e for a, e in zip(answers, expected, strict=True) for tokens in a)
    assert replicas() == before

    # The new head restarts a gateway, which finds the adapter and the pin.
    [gateway] = (r for r in client.status().replicas if r.pool == "gateway")
    hosts.kill(site.addresses["front"], gateway.pid)

    def is_replaced():
        with contextlib.suppress(grpc.RpcError):
            return client.status().ready and gateway.id not in replicas()

    eventually(is_replaced, 300)
    assert answer(requests[1]) == expected[1]
    assert {pool.name: pool.target for pool in client.status().pools}["store"] == 2
    site.ray("down")
