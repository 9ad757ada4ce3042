"""The chart, installed on a real API server."""

import base64
import contextlib
import gzip
import json
import os
from pathlib import Path

import pytest
import yaml

from support.chart import EVERYTHING, groups, helm, render, run, user_config
from support.cluster import eventually
from support.guides import run_guide
from support.processes import ROOT, SMOLVLM, background, free_ports, program


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    """An API server with KubeRay's CRDs, and any others in their folder. No container runs."""
    tmp_path = tmp_path_factory.mktemp("kubernetes")
    folder = os.environ.get("KUBERAY_CRDS") or pytest.skip("KUBERAY_CRDS names no folder of CRDs")
    etcd, peer, port = free_ports(3)
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    run(program("openssl"), "genrsa", "-out", key := tmp_path / "key", 2048)
    urls = [f"--{kind}-client-urls=http://127.0.0.1:{etcd}" for kind in ("listen", "advertise")]
    etcd_flags = [
        *urls,
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
        f"--data-dir={tmp_path}/etcd",
    ]
    api_flags = f"""
        --etcd-servers=http://127.0.0.1:{etcd} --cert-dir={tmp_path} --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=192.0.2.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.96.0.0/24 --token-auth-file={tmp_path}/tokens
        --service-account-key-file={key} --service-account-signing-key-file={key}
        --service-account-issuer=https://localhost --authorization-mode=RBAC
    """.split()
    server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "secret"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))

    def kubectl(*arguments, stdin=None):
        return run(program("kubectl"), *arguments, stdin=stdin)

    def answers(kind):
        with contextlib.suppress(RuntimeError):
            return kubectl("get", kind, "-o", "json")

    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        background(*etcd_flags, command=program("etcd")),
        background(*api_flags, command=program("kube-apiserver")) as api,
    ):
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("HOME", str(tmp_path))
        eventually(lambda: answers("namespace/default"), 120)
        for file in Path(folder).glob("*.yaml*"):
            data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            kubectl("apply", "--server-side", "-f", "-", stdin=data.decode())
        eventually(lambda: answers("rayservices"))
        kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
        kubectl("create", "serviceaccount", "default")
        yield kubectl
        api.kill()


@pytest.fixture
def kubectl(api_server):
    yield api_server
    run(program("helm"), "uninstall", "demo", "--ignore-not-found")


def test_an_upgrade_of_one_pools_size_changes_only_that_pool(kubectl):
    def installed():
        kinds = "rayservices,services,secrets,networkpolicies,poddisruptionbudgets"
        found = json.loads(kubectl("get", kinds, "-l", "triptych/release=demo", "-o", "json"))[
            "items"
        ]
        return {(o["kind"], o["metadata"]["name"]): o for o in found}

    assert "port-forward service/demo-triptych" in helm("install", "demo")
    before = installed()
    helm("upgrade", "demo", "--set", "pools.encoder.replicas=3")
    after = installed()
    service, budget = (
        ("RayService", "demo-triptych"),
        ("PodDisruptionBudget", "demo-triptych-encoder"),
    )
    content = lambda o: o.get("spec") or o["data"]  # noqa: E731
    assert {name for name in before if content(before[name]) != content(after[name])} == {
        service,
        budget,
    }
    assert len(base64.b64decode(after["Secret", "demo-triptych"]["data"]["api-key"])) == 40

    old, new = before[service], after[service]
    expected = user_config(old)
    expected["pools"]["encoder"]["replicas"] = groups(old)["encoder"]["replicas"] = 3
    assert user_config(new) == expected
    assert new["spec"]["rayClusterConfig"] == old["spec"]["rayClusterConfig"]


def test_every_optional_part_is_admitted_and_each_pod_is_restricted(kubectl):
    values = EVERYTHING | {"config": EVERYTHING["config"] | {"ec": "valkey://:secret@cache"}}
    known = kubectl("get", "customresourcedefinitions", "-o", "name")
    for key, crd in (("routes", "grpcroutes"), ("serviceMonitor", "prometheusrules")):
        if crd not in known:
            del values[key]
    helm("install", "demo", values=values)
    objects = render(values)
    cluster = objects["RayService"]["spec"]["rayClusterConfig"]
    templates = [g["template"] for g in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    for template in (*templates, objects["Pod"]):
        pod = {"apiVersion": "v1", "kind": "Pod"} | template
        pod["metadata"]["name"] = "trial"
        kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod))


def test_an_upgrade_keeps_the_hubs_token(kubectl):
    def token():
        secret = json.loads(kubectl("get", "secret/demo-triptych", "-o", "json"))
        return base64.b64decode(secret["data"].get("hf-token", ""))

    helm("install", "demo", values={"secrets": {"hfToken": "first"}})
    helm("upgrade", "demo", values={"pools": {"lm": {"replicas": 2}}})
    assert token() == b"first"
    helm("upgrade", "demo", values={"secrets": {"hfToken": "second"}})
    assert token() == b"second"
    removal = '[{"op": "remove", "path": "/data/hf-token"}]'
    kubectl("patch", "secret/demo-triptych", "--type=json", "--patch", removal)
    helm("upgrade", "demo", "--reset-values")
    assert token() == b""


def required_objects(pod):
    """The Secrets and claims without which the kubelet does not start a pod."""
    for variable in pod["containers"][0]["env"]:
        source = variable.get("valueFrom", {}).get("secretKeyRef")
        if source and not source.get("optional"):
            yield f"secret/{source['name']}"
    for volume in pod["volumes"]:
        if "secret" in volume and not volume["secret"].get("optional"):
            yield f"secret/{volume['secret']['secretName']}"
        if "persistentVolumeClaim" in volume:
            yield f"pvc/{volume['persistentVolumeClaim']['claimName']}"


@pytest.mark.parametrize("more", [{}, {"state": {"storageClass": "nfs"}}])
def test_redis_can_be_cleaned_up_after_an_uninstall(kubectl, more):
    """KubeRay does that with a copy of the head's pod, once the head has stopped."""
    values = {"head": {"faultTolerance": {"address": "valkey:6379"}}} | more
    helm("install", "demo", values=values)
    run(program("helm"), "uninstall", "demo")
    service = render(values)["RayService"]
    head = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
    for name in required_objects(head):
        assert "deletionTimestamp" not in json.loads(kubectl("get", name, "-o", "json"))["metadata"]
    timeout = int(service["metadata"]["annotations"]["ray.io/gcs-ft-deletion-timeout"])
    assert timeout > head["terminationGracePeriodSeconds"] + 300  # The Job's own deadline.


@pytest.mark.slow
def test_a_drain_evicts_a_head_only_if_it_is_fault_tolerant(kubectl):
    def start_head(name):
        template = render()["RayService"]["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]
        template["metadata"]["name"] = name
        pod = {"apiVersion": "v1", "kind": "Pod"} | template
        kubectl("create", "-f", "-", stdin=json.dumps(pod))
        status = {
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        }
        kubectl("patch", "pod", name, "--subresource=status", "--patch", json.dumps(status))

    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/default/pods/{name}/eviction?dryRun=All"
        kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    def healthy():
        budgets = json.loads(kubectl("get", "poddisruptionbudgets", "-o", "json"))["items"]
        return sum(budget["status"]["currentHealthy"] for budget in budgets)

    flags = ("--controllers=disruption", "--leader-elect=false", "--secure-port=0")
    controller = program("kube-controller-manager")
    with background(*flags, f"--kubeconfig={os.environ['KUBECONFIG']}", command=controller):
        helm("install", "demo")
        for count, name in enumerate(("active", "pending"), 1):
            start_head(name)
            eventually(lambda count=count: healthy() == count, 120)
            with pytest.raises(RuntimeError, match="disruption budget"):
                evict("active")
        helm("upgrade", "demo", values={"head": {"faultTolerance": {"address": "valkey:6379"}}})
        evict("active")


# No pod runs, so a local cluster answers in place of the forwarded ports.
GUIDE_STAND_INS = """
REGISTRY=registry.example
docker() { [ $1 = push ] || test -f $3; }
helm() { [ $1 = test ] || command helm "$@"; }
kubectl() { if [ $1 = port-forward ]; then command kubectl get $2; else command kubectl "$@"; fi; }
"""


def test_the_guide(kubectl, cluster, vision_model, tmp_path):
    models = {SMOLVLM: vision_model}
    printed = run_guide("docs/guides/kubernetes.md", tmp_path, models, GUIDE_STAND_INS, cluster)
    assert "These are estimates" in printed
    assert "8000/TCP" in printed
    service = json.loads(kubectl("get", "rayservice/demo-triptych", "-o", "json"))
    assert user_config(service)["pools"]["lm"]["replicas"] == 2
    guide = (ROOT / "docs/guides/kubernetes.md").read_text()
    assert f"docker push {image_of(service, 'lm')}" in guide.replace(
        "$REGISTRY", "registry.example"
    )
    on_gpus = render(yaml.safe_load((tmp_path / "gpu.yaml").read_text()))["RayService"]
    for pool in ("encoder", "lm"):
        assert f"`{image_of(on_gpus, pool).partition(':')[2]}`" in guide


def image_of(service, pool):
    return groups(service)[pool]["template"]["spec"]["containers"][0]["image"]
