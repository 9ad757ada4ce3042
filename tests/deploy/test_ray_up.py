"""A real `ray up` of the on-premise file, over SSH, to a head and two workers."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from support import hosts
from support.cluster import Client, chat
from support.load import under_load
from support.processes import ROOT
from support.rays import RAY
from support.reference import assert_matches
from support.tiny import picture

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1200)]

POOLS = {
    "encoder": {"resources": {"GPU": 1}},
    "prefill": {"resources": {"large-memory": 1}},
    "decode": {"resources": {"neuron_cores": 1}},
}


@pytest.fixture(scope="module", autouse=True)
def network():
    hosts.make_network()


@pytest.mark.parametrize("source", ["checkout", "wheel"])
def test_ray_up_alone_ends_with_an_answer_from_three_hosts(
    source, vision_model, reference, monkeypatch
):
    laptop = hosts.FOLDER / f"{source}-laptop"
    model = shutil.copytree(vision_model, laptop / "model")
    config = yaml.safe_load((ROOT / "deploy/ray/triptych.yaml").read_text())
    config |= {"model": str(model), "precision": "float32", "pools": POOLS, "upgrade": "in-place"}
    (laptop / "triptych.yaml").write_text(yaml.safe_dump(config))

    first = 10 if source == "checkout" else 20
    addresses = {
        pool: f"10.77.0.{first + n}" for n, pool in enumerate(("prefill", "encoder", "decode"))
    }
    head, *workers = addresses.values()
    cluster = yaml.safe_load((ROOT / "deploy/ray/on-premise.yaml").read_text())
    cluster["cluster_name"] = source
    cluster["provider"] |= {"head_ip": head, "worker_ips": workers}
    cluster["auth"] = {"ssh_user": "root", "ssh_private_key": str(hosts.FOLDER / "key")}
    cluster["file_mounts"]["~/triptych/triptych.yaml"] = str(laptop / "triptych.yaml")
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", laptop / "dist"]
        subprocess.run([*build, ROOT], check=True)
        cluster["file_mounts"]["~/triptych/source"] = str(laptop / "dist")
    (laptop / "cluster.yaml").write_text(yaml.safe_dump(cluster))

    def ray(command):
        environment = os.environ | hosts.environment() | {"HOME": str(laptop)}
        arguments = [RAY, command, "-y", laptop / "cluster.yaml"]
        result = subprocess.run(
            arguments, cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    with contextlib.ExitStack() as stack:
        homes = {
            pool: stack.enter_context(
                hosts.host(f"{source[0]}-{pool}", at, POOLS[pool]["resources"])
            )
            for pool, at in addresses.items()
        }
        [address] = re.findall(r"gRPC +([\d.]+:\d+)", ray("up"))
        assert address == f"{head}:50051"
        keys = dict(re.findall(r"(\w+)=(\w+)", (homes["prefill"] / "triptych/keys").read_text()))
        monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", keys["TRIPTYCH_ADMIN_KEY"])
        client, turns = Client(address, 8000), [("user", [picture(1), "What?"])]
        bearer = [("authorization", f"Bearer {keys['TRIPTYCH_API_KEY']}")]
        response = client.generate(chat(turns, logprobs=True), metadata=bearer)
        assert_matches(response, reference.greedy(turns, 12))
        nodes = {replica.id: replica.node for replica in client.status().replicas}
        ran = {stage.name: nodes[stage.replica] for stage in response.stages}
        assert [ran[stage] for stage in ("encode", "prefill", "decode")] == [
            homes[pool].name for pool in ("encoder", "prefill", "decode")
        ]

        if source == "checkout":  # New code replaces every replica, the gateway too.
            copy = laptop / "source"
            shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*"))
            with (copy / "services/__init__.py").open("a") as file:
                file.write("# Changed.\n")
            cluster["file_mounts"]["~/triptych/source"] = str(copy)
            (laptop / "cluster.yaml").write_text(yaml.safe_dump(cluster))
        monkeypatch.setenv("TRIPTYCH_API_KEY", keys["TRIPTYCH_API_KEY"])
        with under_load(client):
            ray("up")
        kept = nodes.keys() & {replica.id for replica in client.status().replicas}
        assert len(kept) == (0 if source == "checkout" else len(nodes))
        ray("down")
