"""What can be checked of the cluster files with no cloud."""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pip
import pytest
import yaml
from packaging.requirements import Requirement

from support.cluster import eventually, question, tokens_of
from support.processes import ROOT, free_ports, triptych
from support.rays import ray_cluster
from support.tiny import picture
from triptych.services.config.file import read_config

FOLDER = ROOT / "deploy/ray"
LOCKED = dict(re.findall(r"(?m)^(.+?)==([\w.]+)", (ROOT / "requirements.lock").read_text()))


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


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
    types = read("aws.yaml")["available_node_types"]
    for pool in read_config(FOLDER / "triptych.yaml").pools.values():
        fits = {n for n, t in types.items() if t["resources"]["CPU"] >= pool.resources["CPU"]}
        assert fits == {"cpu", "gpu", "neuron"}


def test_the_aws_head_may_read_the_parameters_that_name_images():
    nodes = {name: t["node_config"] for name, t in read("aws.yaml")["available_node_types"].items()}
    profile = nodes["head"]["IamInstanceProfile"]["Name"]
    made = {name: r["Properties"] for name, r in read("aws-role.yaml")["Resources"].items()}
    assert made["Profile"] == {"InstanceProfileName": profile, "Roles": [{"Ref": "Role"}]}
    [allowed] = made["Role"]["Policies"][0]["PolicyDocument"]["Statement"]
    assert (allowed["Effect"], allowed["Action"]) == ("Allow", "ssm:GetParameters")
    for name in ("cpu", "gpu"):
        arn = nodes[name]["ImageId"].replace("resolve:ssm:", "arn:aws:ssm:us-west-2::parameter")
        assert fnmatch.fnmatch(arn, allowed["Resource"])


def test_aws_nodes_suit_their_accelerators():
    cluster = read("aws.yaml")
    assert "python3-dev" in " ".join(cluster["setup_commands"]).split()
    neuron = cluster["available_node_types"]["neuron"]["node_config"]
    assert neuron["InstanceType"].startswith(("trn2.", "trn3"))
    assert "latest" not in neuron["ImageId"]


@pytest.mark.parametrize("name", ["aws.yaml", "on-premise.yaml"])
def test_the_head_runs_the_autoscaler_that_updates_running_workers(name):
    """`ray up` exports the switch for v2. `make test-ray-up` shows that v1 delivers new code."""
    ray = 'ray() { [ "$1" = start ] && printenv RAY_enable_autoscaler_v2; }'
    script = f"{ray}; export RAY_enable_autoscaler_v2=1; {read(name)['head_start_ray_commands'][0]}"
    assert subprocess.check_output(["bash", "-c", script], text=True) == "0\n"


def test_ray_is_held_to_the_minor_version_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [ray] = [r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "ray"]
    major, minor, _ = LOCKED["ray"].split(".")
    assert LOCKED["ray"] in ray and f"{major}.{int(minor) + 1}.0" not in ray


def write_wheel(folder, name, version, *requires):
    """An empty package, for pip to choose among."""
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"version = {version!r}")
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def make_environment(folder):
    """Returns its site-packages."""
    venv.create(folder, symlinks=True)
    return next(folder.glob("lib/*/site-packages"))


@pytest.mark.parametrize("neuron", [False, True])
def test_a_node_gets_the_locked_versions_and_keeps_the_neuron_sdks(neuron, tmp_path):
    node, index, sdk = tmp_path / "triptych", tmp_path / "index", tmp_path / "sdk"
    (make_environment(node / "env") / "pip").symlink_to(Path(pip.__file__).parent)
    for target, source in read("aws.yaml")["file_mounts"].items():
        if (ROOT / source).is_file():
            shutil.copy(ROOT / source, target.replace("~", str(tmp_path)))
    expected = {n: LOCKED[n] for n in ("ray", "av", "torch", "transformers", "huggingface_hub")}
    write_wheel(node / "source", "triptych", "1", *expected)
    for name, version in expected.items():
        write_wheel(index, name, version)
        write_wheel(index, name, "999")
    if neuron:
        own = {"torch": "2.9.1", "transformers": "4.57.6", "huggingface_hub": "0.36", "nxd": "0.9"}
        packages = make_environment(sdk)
        for name, version in (own | {"ray": "2.50"}).items():
            shutil.unpack_archive(write_wheel(tmp_path, name, version), packages, "zip")
        expected |= own
    # These keep the script from changing this machine's own packages.
    (programs := tmp_path / "bin").mkdir()
    for name, status in (("sudo", 0), ("apt-get", 0), ("dpkg-query", 1)):
        (programs / name).write_text(f'#!/bin/sh\necho "$@" >> ~/{name}.log; exit {status}')
        (programs / name).chmod(0o755)
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": tmp_path, "NEURON_SDK": sdk}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": index}
    subprocess.run(["bash", node / "setup.sh", "install"], env=environment, check=True)

    show = f"import os; print(*(__import__(n).version for n in {[*expected]}), os.environ['PATH'])"
    command = ["bash", "-c", '. ~/.bashrc; python -c "$0"', show]
    *versions, path = subprocess.check_output(command, env=environment, text=True).split(
        maxsplit=len(expected)
    )
    assert dict(zip(expected, versions, strict=True)) == expected
    assert (f":{sdk}/bin:" in path) == neuron
    installer = "sudo" if os.getuid() else "apt-get"
    assert "fonts-noto-cjk" in (tmp_path / f"{installer}.log").read_text()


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
