"""Which of the chart's pods get each key and certificate."""

import base64
import json
import os

import pytest

from support.chart import groups, mounted, pods_of, render, render_all, user_config, variables_of
from support.kuberay import needs_swap
from triptych.services.cluster.release import VALKEY_PASSWORD, move_password_to_environment
from triptych.services.config.validation import parse_config


def test_keys_are_files_of_the_pods_that_need_them_unless_env_sets_them():
    def files(*overruled):
        env = [{"name": name, "value": "set"} for name in overruled]
        found = {}
        for name, pod in pods_of(render({"env": env})["RayService"]).items():
            assert variables_of(pod).keys() & {api, admin, "HF_TOKEN"} == set(overruled)
            if folder := variables_of(pod).get("TRIPTYCH_SECRETS_FOLDER"):
                secret = mounted(pod, folder).get("secret", {"items": []})
                found[name] = {item["path"]: item["key"] for item in secret["items"]}
        return found

    api = "TRIPTYCH_API_KEY"
    admin = "TRIPTYCH_ADMIN_KEY"
    keys = {api: "api-key", admin: "admin-key"}
    assert files() == {"head": keys | {"HF_TOKEN": "hf-token"}, "gateway": keys}
    assert files(api, admin) == {"head": {"HF_TOKEN": "hf-token"}, "gateway": {}}


def test_only_gateways_mount_tenants_keys_and_a_new_tenant_changes_no_pod():
    secrets = {"secrets": {"tenantKeys": "teams"}}
    limits = {"requests": 4, "tokensPerMinute": 20_000_000}
    search = {"weight": 0.5, "bestPriority": -1, "models": [], "limits": limits}
    service = render(secrets | {"tenants": {"search": search, "ads": {}, "old": None}})[
        "RayService"
    ]
    tenants = parse_config(user_config(service)).tenants
    assert tenants.keys() == {"search", "ads"}
    assert tenants["search"].model_dump(exclude_none=True) == {
        "keys_file": "/tenant-keys/search",
        "weight": 0.5,
        "models": [],
        "best_priority": -1,
        "limits": {"requests": 4, "tokens_per_minute": 20_000_000},
    }
    for name, group in groups(service).items():
        pod = group["template"]["spec"]
        mounts = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
        teams = [v["name"] for v in pod["volumes"] if v.get("secret") == {"secretName": "teams"}]
        assert [mounts[each] for each in teams] == (["/tenant-keys"] if name == "gateway" else [])
    assert groups(service) == groups(render(secrets)["RayService"])


def test_every_pod_has_the_files_that_cluster_tls_names():
    service = render({"clusterTls": {"existingSecret": "mutual"}})["RayService"]
    files = user_config(service)["cluster_tls"]
    for group in (service["spec"]["rayClusterConfig"]["headGroupSpec"], *groups(service).values()):
        pod = group["template"]["spec"]
        [volume] = [
            v["name"] for v in pod["volumes"] if v.get("secret") == {"secretName": "mutual"}
        ]
        [at] = [m["mountPath"] for m in pod["containers"][0]["volumeMounts"] if m["name"] == volume]
        assert files == {"ca": f"{at}/ca.crt", "cert": f"{at}/tls.crt", "key": f"{at}/tls.key"}
    assert "cluster_tls" not in user_config(render({"clusterTls": None})["RayService"])


def secret_files(objects, pod):
    """What the pod finds in its secrets folder, of the Secrets that the chart makes."""
    data = {o["metadata"]["name"]: o["data"] for o in objects if o["kind"] == "Secret"}
    sources = [each["secret"] for each in mounted(pod, "/secrets")["projected"]["sources"]]
    assert all(source["optional"] for source in sources)
    return {
        item["path"]: base64.b64decode(data[source["name"]][item["key"]]).decode()
        for source in sources
        for item in source["items"]
        if item["key"] in data.get(source["name"], {})
    }


@pytest.mark.parametrize(
    ("url", "secrets"),
    [
        ("valkey://:hunter2@cache", {}),
        ("valkeys://me:hunter2%2F%2541%zz+$1:@é@cache:7/1?ttl_seconds=5", {"existingSecret": "a"}),
    ],
)
def test_valkeys_password_goes_to_a_secret_as_a_deploy_would_read_it(url, secrets, monkeypatch):
    monkeypatch.setenv(VALKEY_PASSWORD, "")
    objects = render_all({"config": {"ec": url}, "secrets": secrets})
    [service] = [o for o in objects if o["kind"] == "RayService"]
    assert "hunter2" not in json.dumps(objects)
    config = user_config(service)
    assert config["ec"] == move_password_to_environment(parse_config(config | {"ec": url})).ec
    files = secret_files(objects, pods_of(service)["head"])
    assert files.pop(VALKEY_PASSWORD) == os.environ[VALKEY_PASSWORD]
    assert files.keys() == (set() if secrets else {"TRIPTYCH_API_KEY", "TRIPTYCH_ADMIN_KEY"})


def test_a_new_valkey_password_changes_no_pod_and_a_url_without_one_stays():
    def rendered(url):
        return render({"config": {"ec": url}})["RayService"]

    assert not needs_swap(rendered("valkey://:old@cache"), rendered("valkey://:new@cache"))
    assert user_config(rendered("valkey://me@cache:7"))["ec"] == "valkey://me@cache:7"
