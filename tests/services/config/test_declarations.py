"""Inheritance, restarts and reloads, for every key that is declared."""

from typing import Annotated

import pytest

from support.processes import ROOT
from triptych.services.cluster.release import ModelRelease, Release
from triptych.services.config.declaration import Key, Scope, Section, declarations
from triptych.services.config.settings import ClusterSettings, ModelSettings, Settings
from triptych.services.config.topology import Pool, PoolId, Role
from triptych.services.config.validation import ConfigError, parse_config

MODEL_KEYS = declarations(ModelSettings)
POOLS = {"encoder": {}, "prefill": {}, "decode": {}, "lm": {}}
# A valid value that is not the default, for each key where 7 is none.
OTHER_VALUES = {
    "model": "org/other",
    "served_model_name": "other",
    "precision": "int8",
    "model_impl": "transformers",
    "engine": "vllm",
    "engine_python": "/opt/vllm/bin/python",
    "engine_args": {"seed": 7},
    "slo": {"ttft_seconds": 7},
    "media": {"fps": 7},
    "sampling": {"top_k": 7},
    "chat_template": "{{ 7 }}",
    "chat_template_kwargs": {"depth": 7},
    "gpu_memory_utilization": 0.7,
    "parse_special_tokens": False,
    "adapters": {"tuned": "org/tuned"},
    "speculate": "off",
    "prefix_cache": False,
    "kv_folder": "/var/cache/kv",
    "upgrade": "in-place",
}


def with_other_value(path):
    value = OTHER_VALUES.get(path[0], 7)
    for name in reversed(path):
        value = {name: value}
    return value


def release_of(fields):
    config = parse_config(fields)
    models = {model.key: ModelRelease(model, "id", None, {}, {}) for model in config.models}
    return Release(config, models, "code", {})


def effect(old, new):
    """The roles that a deploy replaces, and whether gateways reopen the model."""
    replaced = {p.role for id_, p in old.pools.items() if old.revisions[id_] != new.revisions[id_]}
    versions = [m.for_gateways(r.config).version() for r in (old, new) for m in r.models.values()]
    return replaced, versions[0] != versions[1]


def test_a_key_with_no_declaration_is_refused():
    class Inner(Section):
        declared: Annotated[int, Key(Scope.MODEL, read_by=())] = 0
        forgotten: int = 0

    class Outer(Section):
        inner: Inner = Inner()

    with pytest.raises(TypeError, match=r"Inner\.forgotten needs a Key"):
        declarations(Outer)


def test_each_key_is_declared_with_the_scope_of_its_section():
    def scopes(section):
        """`limits` is in two sections, since its keys differ in scope."""
        return {key.scope for path, key in declarations(section).items() if path[0] != "limits"}

    assert scopes(ClusterSettings) == {Scope.CLUSTER}
    assert scopes(ModelSettings) == {Scope.INHERITED, Scope.MODEL}
    assert scopes(Pool) == {Scope.POOL}


def test_gateways_reload_each_key_of_theirs_that_models_can_differ_in():
    for path, key in declarations(Settings).items():
        if key.scope is not Scope.CLUSTER:
            assert key.reloads == (Role.GATEWAY in key.read_by), path


@pytest.mark.parametrize(
    ("key", "replaced", "reloads"),
    [
        ("engine", {Role.ENCODER, Role.LM}, True),
        ("engine_python", {Role.LM}, False),
        ("engine_args", {Role.LM}, False),
    ],
)
def test_an_engines_key_has_its_declared_effect(key, replaced, reloads):
    fields = {"model": "org/model", "pools": {"gateway": {}, "encoder": {}, "lm": {}}}
    if key != "engine":
        fields["engine"] = "vllm"
    changed = fields | with_other_value((key,))
    assert effect(release_of(fields), release_of(changed)) == (replaced, reloads)


# These are valid only with other keys. No replica reads `devices`.
DEPENDENT_KEYS = ("devices", "engine", "engine_python", "engine_args")


@pytest.mark.parametrize(
    "path", [p for p in MODEL_KEYS if p[0] not in DEPENDENT_KEYS], ids=".".join
)
def test_a_key_has_its_declared_effect_wherever_it_is_written(path):
    key = MODEL_KEYS[path]
    change = with_other_value(path)
    model = {"model": "org/model", "pools": POOLS}
    shared = {"gateway": {}, "store": {}}
    alone = model | {"pools": shared | POOLS}
    listed = {"pools": shared, "models": {"a": model}}
    own = listed | {"models": {"a": model | change}}

    replaced = set(key.read_by) - {Role.GATEWAY} if key.reloads else set(key.read_by)
    expected = replaced, key.reloads
    assert effect(release_of(alone), release_of(alone | change)) == expected
    if key.scope is Scope.CLUSTER:
        with pytest.raises(ConfigError, match="all models share"):
            parse_config(own)
    else:
        assert effect(release_of(listed), release_of(own)) == expected
    if key.scope is Scope.MODEL:
        beside = {"model": "org/top"} | listed
        assert parse_config(beside | change).models[1] == parse_config(beside).models[1]
    else:
        assert effect(release_of(listed), release_of(listed | change)) == expected


def test_a_pools_id_is_read_as_it_is_written():
    ids = {"lm": PoolId("", "lm"), "vision.lm": PoolId("vision", "lm")}
    assert {str(pool_id): pool_id for pool_id in ids.values()} == ids
    assert {text: PoolId.parse(text) for text in ids} == ids
    assert PoolId.parse(".lm") not in ids.values()


def test_the_manual_has_every_key():
    def names(schema):
        return [
            name
            for each in (schema, *schema["$defs"].values())
            for name in each.get("properties", ())
        ]

    manual = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    keys = names(Settings.model_json_schema()) + names(Pool.model_json_schema())
    assert [key for key in keys if f"`{key}`" not in manual] == []
