"""What can be checked of the cluster files with no cloud."""

import json
import subprocess
import sys

import pytest
import yaml

from support.cluster import eventually, question, tokens_of
from support.processes import ROOT, free_ports, triptych
from support.rays import ray_cluster
from support.tiny import picture
from triptych.services.config.file import read_config

FOLDER = ROOT / "deploy/ray"


@pytest.mark.parametrize("name", ["aws.yaml", "on-premise.yaml"])
def test_ray_accepts_the_file(name):
    code = (
        "import sys, yaml; from ray.autoscaler._private import util\n"
        "config = util.prepare_config(yaml.safe_load(sys.stdin)); util.validate_config(config)\n"
        "print(config['head_setup_commands'], config['worker_setup_commands'])"
    )
    text = (FOLDER / name).read_text()
    commands = subprocess.check_output([sys.executable, "-c", code], input=text, text=True)
    assert "ray-wheels" not in commands  # Ray's default set-up installs a nightly build.
    assert all((ROOT / path).exists() for path in yaml.safe_load(text)["file_mounts"].values())


def test_each_pool_of_the_sample_fits_an_aws_worker_and_not_the_head():
    types = yaml.safe_load((FOLDER / "aws.yaml").read_text())["available_node_types"]
    for pool in read_config(FOLDER / "triptych.yaml").pools.values():
        fits = {n for n, t in types.items() if t["resources"]["CPU"] >= pool.resources["CPU"]}
        assert fits == {"cpu", "gpu", "neuron"}


@pytest.mark.slow
def test_a_pending_replica_makes_rays_autoscaler_add_a_node(vision_model, tmp_path, monkeypatch):
    """Ray's own stand-in for a cloud starts each new node as processes on this machine."""
    worker = {
        "resources": {"CPU": 1, "GPU": 1},
        "node_config": {},
        "min_workers": 0,
        "max_workers": 2,
    }
    head = {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0}
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True}
    [port] = free_ports(1)
    provider["gcs_address"] = f"127.0.0.1:{port}"
    cloud = {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": provider | {"disable_launch_config_check": True},
        "available_node_types": {"ray.head.default": head, "gpu": worker},
        "head_node_type": "ray.head.default",
    }
    defaults = {"upscaling_speed": 1.0, "idle_timeout_minutes": 5, "file_mounts": {}, "auth": {}}
    lists = ["initialization", "setup", "head_setup", "worker_setup"]
    lists += ["head_start_ray", "worker_start_ray"]
    defaults |= {f"{name}_commands": [] for name in lists} | {"cluster_synced_files": []}
    (file := tmp_path / "cloud.json").write_text(json.dumps(cloud | defaults))
    for name, value in {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "0"}.items():
        monkeypatch.setenv(name, value)
    with ray_cluster(tmp_path, f"--autoscaling-config={file}", port=port) as ray:
        deployed = ray.deploy(
            vision_model, "--timeout", 120, pools={"encoder": {"resources": {"GPU": 1}}, "lm": {}}
        )
        assert deployed.returncode == 0, deployed.stderr
        assert triptych("scale", "encoder", 2, "--address", ray.client.address).returncode == 0
        eventually(lambda: ray.python("print(len(ray.nodes()))").strip() == "3")
        assert len(tokens_of(ray.client.generate(question(picture(0))))) == 12
