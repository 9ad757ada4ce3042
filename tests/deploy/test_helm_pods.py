"""The chart's pods: their volumes, their memory, and how they stop."""

import pytest

from support.chart import mounted, pods_of, render, user_config, variables_of
from triptych.services.config.settings import Limits
from triptych.services.config.validation import parse_config


@pytest.mark.parametrize(
    ("state", "claim"),
    [({"existingClaim": "jobs"}, "jobs"), ({"storageClass": "nfs"}, "demo-triptych-state")],
)
def test_the_head_and_the_gateways_mount_the_claim_for_state(state, claim):
    objects = render({"state": state})
    assert parse_config(user_config(objects["RayService"])).state == "/state"
    volumes = {name: mounted(pod, "/state") for name, pod in pods_of(objects["RayService"]).items()}
    claims = {name: v["persistentVolumeClaim"]["claimName"] for name, v in volumes.items() if v}
    assert claims == {"head": claim, "gateway": claim}
    assert ("PersistentVolumeClaim" in objects) == ("storageClass" in state)


def test_no_default_limit_evicts_a_pod_for_the_size_of_its_model():
    for pod in pods_of(render()["RayService"]).values():
        assert mounted(pod, "/cache")["emptyDir"] == {}
        assert variables_of(pod)["TRIPTYCH_PRUNE_MODELS"] == "1"
    pod = pods_of(render({"modelCache": {"sizeLimit": "7Gi"}})["RayService"])["lm"]
    assert mounted(pod, "/cache")["emptyDir"] == {"sizeLimit": "7Gi"}
    pod = pods_of(render({"modelCache": {"existingClaim": "shared"}})["RayService"])["lm"]
    assert "TRIPTYCH_PRUNE_MODELS" not in variables_of(pod)


def test_the_default_gateway_has_the_memory_that_the_manual_asks_for():
    """Bodies being read, live requests and background work each have `buffered_mb`."""
    limit = pods_of(render()["RayService"])["gateway"]["containers"][0]["resources"]["limits"]
    assert int(limit["memory"].removesuffix("Gi")) * 1024 > 3 * 3 * Limits().buffered_mb


def test_every_pod_outlasts_the_gateways_drain():
    service = render({"config": {"drain_seconds": 100}})["RayService"]
    config = parse_config(user_config(service))
    for name, pod in pods_of(service).items():
        hook = " ".join(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"])
        seconds = int(hook.rpartition("sleep ")[2])
        assert config.notice_seconds + 100 < seconds < pod["terminationGracePeriodSeconds"]
        assert ("TRIPTYCH_DRAIN_FILE" in hook) == (name == "gateway")
        assert ("TRIPTYCH_DRAIN_FILE" in variables_of(pod)) == (name == "gateway")
    probe = pods_of(service)["gateway"]["containers"][0]["readinessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] < config.notice_seconds
