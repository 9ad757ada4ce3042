"""Tenants' settings, their key files, and the tenants of TRIPTYCH_API_KEY."""

import logging

import pytest

from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.ray.served_configs import read_config as read_kept
from triptych.services.cluster.ray.served_configs import write_config
from triptych.services.config.file import read_config
from triptych.services.config.spelling import spell
from triptych.services.config.validation import ConfigError, parse_config
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.tenants.registry import TenantRegistry
from triptych.services.runtime.keys import CLUSTER_TOKEN, require_key

OLD = "SECRET-old-0123456789abcdef"
NEW = "SECRET-new-0123456789abcdef"


@pytest.fixture
def file(tmp_path, monkeypatch):
    for variable in ("TRIPTYCH_API_KEY", "TRIPTYCH_ADMIN_KEY", CLUSTER_TOKEN):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "keys"


def config_of(file, **settings):
    return parse_config({"model": "m", "tenants": {"search": {"keys_file": str(file)}}} | settings)


def tenant_of(registry, key):
    try:
        return registry.authorize(f"Bearer {key}")
    except RequestError:
        return None


def settle(registry):
    registry.refresh()
    registry.refresh()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(file, encoding):
    file.write_bytes(f"{OLD} # Zoë's\r\n\r\n# {OLD}-retired\r\n  {NEW}".encode(encoding))
    registry = TenantRegistry(config_of(file))
    assert tenant_of(registry, OLD).name == tenant_of(registry, NEW).name == "search"
    assert not any(tenant_of(registry, key) for key in ("", "#", f"{OLD}-retired"))


@pytest.mark.parametrize("content", [None, "", f"\n# {OLD}\n"])
def test_deleting_a_last_key_or_its_file_revokes_it(file, content):
    file.write_text(OLD)
    registry = TenantRegistry(config_of(file))
    file.unlink()
    if content is not None:
        file.write_text(content)
    registry.refresh()
    assert tenant_of(registry, OLD)  # Its writer may only have begun.
    registry.refresh()
    assert not tenant_of(registry, OLD) and not tenant_of(registry, "")


@pytest.mark.parametrize("content", [NEW[:8], OLD[:20], f"{NEW}\n{NEW[:8]}", "\0" * 40])
def test_a_half_written_file_changes_nothing(file, content, caplog):
    file.write_text(OLD)
    registry = TenantRegistry(config_of(file))
    file.write_text(content)
    settle(registry)
    assert tenant_of(registry, OLD)
    assert not any(tenant_of(registry, key) for key in ("", NEW, NEW[:8], OLD[:20]))
    assert caplog.text.count("is unusable") == 1
    assert "SECRET" not in caplog.text


def test_a_file_counts_only_once_its_writer_has_stopped(file):
    file.write_text(OLD)
    registry = TenantRegistry(config_of(file))
    before = tenant_of(registry, OLD)
    file.write_text(NEW[:20])
    registry.refresh()
    assert tenant_of(registry, OLD) and not tenant_of(registry, NEW[:20])
    file.write_text(NEW)
    settle(registry)
    assert tenant_of(registry, NEW) == before
    with pytest.raises(RequestError):
        registry.identify(f"Bearer {OLD}")


def test_a_server_whose_file_is_missing_stays_closed_until_it_appears(file):
    config = config_of(file, host="0.0.0.0")
    require_key(config)
    with pytest.raises(SetupError):
        require_key(config, CLUSTER_TOKEN)
    registry = TenantRegistry(config)
    assert not tenant_of(registry, "")
    file.write_text(NEW)
    settle(registry)
    assert tenant_of(registry, NEW)
    with pytest.raises(RequestError, match="administration is off"):
        registry.authorize(f"Bearer {NEW}", as_admin=True)


def test_each_key_of_the_environment_is_a_tenant_with_a_lasting_name(file, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    file.write_text(NEW)
    monkeypatch.setenv("TRIPTYCH_API_KEY", OLD)
    alone = tenant_of(TenantRegistry(config_of(file)), OLD)
    monkeypatch.setenv("TRIPTYCH_API_KEY", f"search,{NEW},{OLD}")
    registry = TenantRegistry(config_of(file))
    tenants = [tenant_of(registry, key) for key in ("search", NEW, OLD)]
    assert tenants[1].name == "search"
    assert tenants[2].name == alone.name != tenants[0].name
    assert alone.cache_scope == ""
    assert [tenant.cache_scope for tenant in tenants] == ["search", "tenant search", OLD]
    assert "SECRET" not in repr(tenants) + caplog.text


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        ({"a": OLD}, "tenants.a: should be a valid dictionary"),
        ({"a": {"keys": [OLD]}}, "tenants.a.keys: unknown key; did you mean keys_file"),
        ({"a": {"keys_file": "k", "weight": 0}}, "tenants.a.weight"),
        ({"a": {"keys_file": "k", "limits": {"request": 1}}}, "did you mean requests"),
        ({"a": {"keys_file": "k", "models": ["x"]}}, "no model has the key or name 'x'; use m"),
        ({"a": {"keys_file": "k"}, "b": {"keys_file": "k"}}, "a has this file too"),
        ({"A b": {"keys_file": "k"}}, "a tenant's name"),
        ({"key-1": {"keys_file": "k"}}, "kept for TRIPTYCH_API_KEY"),
    ],
)
def test_a_mistake_is_explained_and_quotes_no_key(tenants, message):
    with pytest.raises(ConfigError, match=message) as caught:
        parse_config({"model": "m", "tenants": tenants})
    assert "SECRET" not in str(caught.value)


def test_a_config_names_a_link_beside_it_and_can_be_stored(tmp_path):
    (tmp_path / "keys").symlink_to(tmp_path / "renewed")
    path = tmp_path / "cluster.yaml"
    path.write_text(
        "version: 1\nmodels: {a: org/a, b: org/b}\ntenants: {t: {keys_file: ./keys, models: [b]}}"
    )
    config = read_config(path)
    assert config.tenants["t"].keys_file == str(tmp_path / "keys")
    assert parse_config(spell(config)) == config
    kept = config.with_models(config.models[0])
    assert read_kept("a", write_config(kept)).models == kept.models
