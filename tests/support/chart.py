"""The Helm chart, rendered."""

import json
import subprocess

import yaml

from support.processes import ROOT, program

CHART = ROOT / "deploy/helm/triptych"


def run(*command, stdin=None):
    result = subprocess.run([*map(str, command)], input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout


def helm(*arguments, values=None):
    return run(program("helm"), *arguments, CHART, "-f", "-", stdin=json.dumps(values or {}))


def render(values=None):
    return {o["kind"]: o for o in yaml.safe_load_all(helm("template", "demo", values=values))}


def serve_config(service):
    return yaml.safe_load(service["spec"]["serveConfigV2"])


def user_config(service):
    return serve_config(service)["applications"][0]["deployments"][0]["user_config"]


def groups(service):
    return {g["groupName"]: g for g in service["spec"]["rayClusterConfig"]["workerGroupSpecs"]}
