"""The chart's values: their mistakes, and the config that they make, served on a local Ray."""

import contextlib
import sys

import grpc
import httpx
import pytest

from support.chart import CHART, EMBEDDER, groups, render, run, serve_config, user_config
from support.cluster import eventually, question, tokens_of
from support.processes import ROOT
from support.rays import ray_cluster
from support.tiny import picture
from triptych.services.config.validation import parse_config


def test_the_chart_names_the_locked_ray():
    version = render()["RayService"]["spec"]["rayClusterConfig"]["rayVersion"]
    assert f"ray=={version}" in (ROOT / "requirements.lock").read_text().split()


def test_the_schema_is_written_from_the_configs_keys(tmp_path):
    run(sys.executable, CHART.with_name("write_schema.py"), written := tmp_path / "schema.json")
    advice = "run deploy/helm/write_schema.py"
    assert written.read_text() == (CHART / "values.schema.json").read_text(), advice


@pytest.mark.parametrize(
    ("values", "place"),
    [
        ({"pools": {"encoder": {"replica": 2}}}, "replica"),
        ({"pools": {"encoder": {"replicas": "two"}}}, "/pools/encoder/replicas"),
        ({"config": {"precision": "fp8"}}, "/config/precision"),
        ({"tenants": {"search": {}}}, "secrets.tenantKeys"),
        ({"pools": {"big": {"replicas": 1}}}, "pools.big.role"),
        ({"pools": {"prefill": {"replicas": 1}}}, "need each other"),
        ({"pools": {"lm": {"engine": "vllm", "device": "neuron"}}}, "pools.lm: the vllm engine"),
        ({"state": {"existingClaim": "jobs", "url": "s3://b/p"}}, "state: set only one"),
        ({"routes": {"host": "a.example"}}, "routes.parentRefs"),
        ({"ingress": {"host": "a.example", "grpcHost": "a.example"}}, "ingress.grpcHost"),
    ],
)
def test_a_mistake_names_its_place(values, place):
    with pytest.raises(RuntimeError, match=place):
        render(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "model: name a model"),
        ({"models": [EMBEDDER, EMBEDDER]}, "the worker group embedder-encoder"),
        ({"models": [EMBEDDER | {"pools": {"decode": {}}}]}, "models.embedder.pools: prefill and"),
        ({"pools": {"lm": {"podsOf": "nowhere"}}}, "pools.lm.podsOf"),
    ],
)
def test_a_mistake_among_models_names_its_place(values, message):
    with pytest.raises(RuntimeError, match=message):
        render(values)


def test_state_may_be_a_url_in_which_releases_keep_apart():
    values = {"state": {"url": "s3://b/p"}}
    config = parse_config(user_config(render(values)["RayService"]))
    assert (config.state, config.cluster_name) == ("s3://b/p", "default.demo")
    assert "state" not in user_config(render({"state": None})["RayService"])


def test_a_model_may_have_several_names():
    service = render({"config": {"served_model_name": ["a", "b"]}})["RayService"]
    assert parse_config(user_config(service)).models[0].names == ["a", "b"]


@pytest.mark.slow
def test_the_rendered_config_serves_on_a_local_ray(vision_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    resources = {f"pool-{name}": 2 for name in groups(render()["RayService"])}

    def apply(encoders):
        """As Ray's dashboard does when KubeRay sends it the config."""
        local = {"host": "127.0.0.1", "grpc_port": ray.grpc_port, "http_port": ray.http_port}
        values = {
            "model": str(vision_model),
            "config": local,
            "pools": {"encoder": {"replicas": encoders}},
        }
        ray.python(
            "from ray import serve; from ray.serve.schema import ServeDeploySchema as Schema\n"
            f"config = Schema(**{serve_config(render(values)['RayService'])!r})\n"
            "serve.start(proxy_location=config.proxy_location)\n"
            "serve.context._get_global_client().deploy_apps(config, _blocking=True)"
        )

    def ready():
        with contextlib.suppress(grpc.RpcError):
            return {r.pid: r.pool for r in ray.client.status().replicas if r.state == "ready"}
        return {}

    with ray_cluster(tmp_path, **resources) as ray:
        apply(1)
        eventually(lambda: len(ready()) == 4, 120)
        assert httpx.get(f"{ray.client.url}/health/accepting").is_success
        answer = ray.client.generate(
            question(picture(0)), metadata=[("authorization", "Bearer user")]
        )
        assert len(tokens_of(answer)) == 12
        before = ready()
        apply(2)
        eventually(lambda: len(ready()) == 5, 120)
        assert [pool for pid, pool in ready().items() if pid not in before] == ["encoder"]
