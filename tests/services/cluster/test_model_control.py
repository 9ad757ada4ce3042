"""The supervisor's decisions for one model, on handles that have no actors."""

import pytest

from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.ray import model_control, served_configs
from triptych.services.cluster.ray.replica_handle import ReplicaHandle
from triptych.services.cluster.release import Release
from triptych.services.cluster.size_changes import SizeChanges
from triptych.services.cluster.slo_needs import Need
from triptych.services.config.validation import parse_config


class Store(dict):
    def under(self, prefix):
        return {
            key.removeprefix(prefix): value for key, value in self.items() if key.startswith(prefix)
        }


@pytest.mark.parametrize("devices", [None, 3])
def test_a_planner_that_fails_leaves_the_pools_as_they_are_until_it_works(
    text_model, monkeypatch, devices
):
    def plan(*_):
        return {"lm": Need(1 / divisor, "a test says so")}

    monkeypatch.setattr(served_configs, "ClusterStore", lambda _: Store())
    monkeypatch.setattr(model_control, "PLAN_SECONDS", -1)
    pool = {"max_replicas": 9, "scaling": {"grow_after_seconds": 0, "shrink_after_seconds": 0}}
    fields = {"model": str(text_model), "slo": {"ttft_seconds": 1}, "pools": {"lm": pool}}
    release = Release.of(complete_config(parse_config(fields | {"devices": devices})))
    name = f"replica/lm/lm/{release.revisions['lm']}/{release.models[''].compatibility_id}"
    replicas, started, changes = (
        [ReplicaHandle(f"{name}/{n}", None) for n in range(3)],
        [],
        SizeChanges(),
    )
    control = model_control.ModelControl("", changes, lambda _, pool: started.append(pool))
    control._plan, divisor = plan, 0

    assert [control.reconcile(release, replicas, {}) for _ in range(3)] == [{"lm": 3}] * 3
    assert "ZeroDivisionError" in control.planner_failure
    assert not started and not changes.latest

    divisor = 0.25
    assert control.reconcile(release, replicas, {}) == {"lm": devices or 4}
    assert not control.planner_failure
    assert [(c.cause, c.reason) for c in changes.latest] == [("slo", "a test says so")] * (
        not devices
    )
