"""The keys of a version-1 config: what they accept, default to and do."""

import pytest
import yaml

from triptych import InvalidRequestError

from .checkpoint import picture
from .facts import DATA, accepted, assert_kept, leaves, nested, settings
from .processes import MODEL, triptych

MINIMAL = {"version": 1, "model": "org/model"}
EVERY_KEY = DATA / "config-every-key.yaml"


@pytest.fixture
def check(tmp_path):
    def checked(config):
        (file := tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
        return yaml.safe_load(triptych("check", file))

    return checked


@pytest.mark.parametrize("file", [EVERY_KEY, DATA / "config-several-models.yaml"])
def test_a_file_that_sets_every_key_is_read_as_it_was_written(file):
    read = settings(yaml.safe_load(triptych("check", file)))
    assert set(settings(yaml.safe_load(file.read_text()))) - set(read) == set()


def test_every_default_is_kept(check):
    """Null is a key that stays unset, so that it is fitted to the machine or the model."""
    read = check(MINIMAL | {"pools": {"lm": {}}})
    given = {path for path, value in leaves(read) if value is not None}
    keys = [path for path, _ in leaves(yaml.safe_load(EVERY_KEY.read_text()))]
    unset = [f"{path} = null" for path in keys if path not in given]
    assert_kept("config-defaults.txt", [*settings(read), *unset])
    assert not check(MINIMAL).get("pools")


def test_every_choice_and_bound_is_still_accepted(check):
    for path, value in accepted("config-values.txt"):
        assert dict(leaves(check(MINIMAL | nested(path, value))))[path] == value


def test_a_pool_that_is_named_for_a_role_has_it(check):
    roles = ("gateway", "store", "encoder", "prefill", "decode", "lm")
    pools = check(MINIMAL | {"pools": dict.fromkeys(roles)})["pools"]
    assert {name: pool["role"] for name, pool in pools.items()} == {role: role for role in roles}


def test_a_folder_that_starts_with_a_dot_is_relative_to_the_file(check, tmp_path):
    read = check({"version": 1, "model": "./model", "adapters": {"a": "./a"}})
    folder = tmp_path.resolve()
    assert (read["model"], read["adapters"]["a"]) == (f"{folder}/model", f"{folder}/a")


def test_the_keys_shape_a_cluster_and_flags_override_them(configured):
    info, status = configured.client.model_info(), configured.status()
    assert (info.name, info.context_length, info.adapters) == (MODEL, 512, ["tuned"])
    assert {pool.name: pool.role for pool in status.pools} == {"gateway": "gateway", "both": "lm"}
    [both] = [replica for replica in status.replicas if replica.pool == "both"]
    assert sorted(both.parts) == ["encoder", "lm"]
    assert (both.gauges["threads"], both.gauges["kv_blocks"]) == (1, 256)


def test_the_limits_refuse_what_they_did(configured):
    options = {"max_tokens": 1, "cache_salt": "limits"}
    assert len(configured.client.generate([picture()] * 2, **options).media) == 2
    with pytest.raises(InvalidRequestError, match=r"limits\.media"):
        configured.client.generate([picture()] * 3, **options)
    response = configured.http.post("/tokenize", json={"prompt": "a" * 2**18})
    assert response.status_code == 413
    assert response.json()["error"]["code"] == "request_too_large"
