"""The Helm chart, rendered."""

import json
import subprocess

import yaml

from support.processes import ROOT, program
from triptych.services.config.validation import parse_config

CHART = ROOT / "deploy/helm/triptych"

EVERYTHING = {
    "model": "/models/smol",
    "config": {"precision": "int8", "upgrade": "in-place", "http_port": 9000},
    "image": {"repository": "registry.example/triptych", "pullSecrets": ["pull"]},
    "pools": {
        "lm": None,
        "encoder": {"replicas": "auto", "minReplicas": 0, "scaling": {"queue_seconds": 2}},
        "fast": {"role": "encoder", "device": "gpu", "image": {"tag": "0.1.0-cuda"}},
        "prefill": {"nodeSelector": {"zone": "a"}, "tolerations": [{"operator": "Exists"}]},
        "decode": {"replicas": 3, "kvCacheMb": 1048576},
    },
    "head": {"faultTolerance": {"address": "valkey:6379", "passwordSecret": "valkey"}},
    "secrets": {"hfToken": "token"},
    "tls": {"existingSecret": "certificate", "serverName": "a.example"},
    "modelCache": {"existingClaim": "cache"},
    "modelFolder": {"existingClaim": "models"},
    "networkPolicy": {"clients": [{"podSelector": {}}]},
    "clusterTls": {"existingSecret": "mutual"},
    "state": {"storageClass": "nfs"},
    "ingress": {"host": "a.example", "grpcHost": "g.example", "className": "c", "tlsSecret": "s"},
    "routes": {"host": "a.example", "grpcHost": "g.example", "parentRefs": [{"name": "public"}]},
    "serviceMonitor": {"enabled": True, "usage": True, "alerts": True},
}
EMBEDDER = {"key": "embedder", "model": "a/b", "pools": {"encoder": {"replicas": 2}}}
SPEECH = {
    "key": "audio",
    "model": "c/d",
    "config": {"limits": {"requests": 9}, "slo": {"ttft_seconds": 2}, "devices": 4},
    "pools": {"encoder": {}, "prefill": {"replicas": "auto"}, "decode": {"podsOf": "prefill"}},
}


def run(*command, stdin=None):
    result = subprocess.run([*map(str, command)], input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout


def helm(*arguments, values=None):
    return run(program("helm"), *arguments, CHART, "-f", "-", stdin=json.dumps(values or {}))


def render_all(values=None):
    return list(yaml.safe_load_all(helm("template", "demo", values=values)))


def render(values=None):
    return {o["kind"]: o for o in render_all(values)}


def serve_config(service):
    return yaml.safe_load(service["spec"]["serveConfigV2"])


def user_config(service):
    return serve_config(service)["applications"][0]["deployments"][0]["user_config"]


def groups(service):
    return {g["groupName"]: g for g in service["spec"]["rayClusterConfig"]["workerGroupSpecs"]}


def pools_of(service):
    return {str(id_): pool for id_, pool in parse_config(user_config(service)).pools.items()}


def pods_of(service):
    head = service["spec"]["rayClusterConfig"]["headGroupSpec"]
    every = {"head": head} | groups(service)
    return {name: group["template"]["spec"] for name, group in every.items()}


def mounted(pod, path):
    """Returns the volume that is mounted there, if any."""
    names = [m["name"] for m in pod["containers"][0]["volumeMounts"] if m["mountPath"] == path]
    return next((volume for volume in pod["volumes"] if volume["name"] in names), None)


def variables_of(pod):
    return {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
