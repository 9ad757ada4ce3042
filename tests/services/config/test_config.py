import contextlib
import json
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support.processes import triptych
from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.release import Release
from triptych.services.config.file import read_config
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.spelling import spell
from triptych.services.config.topology import PoolId
from triptych.services.config.validation import parse_config

SAMPLE = Path(__file__).with_name("version-1.yaml")
TLS = "cluster_tls: {ca: /ca, cert: /cert, key: /key}\n"


def test_the_first_versions_sample_opens_whole():
    config = read_config(SAMPLE)
    dumped, written = spell(config), yaml.safe_load(SAMPLE.read_text())
    pools = written.pop("pools")
    assert written.items() <= dumped.items()
    assert {str(name): (pool.role, pool.size) for name, pool in config.pools.items()} == {
        "gateway": ("gateway", 2),
        "fast": ("encoder", "auto"),
        "encoder": ("encoder", 2),
        "prefill": ("prefill", 1),
        "decode": ("decode", "auto"),
    }
    assert pools["fast"].pop("scaling").items() <= dumped["pools"]["fast"]["scaling"].items()
    assert all((pools[name] or {}).items() <= dumped["pools"][name].items() for name in pools)
    threads = [config.pool_settings(PoolId("", n)).threads for n in ("fast", "encoder", "decode")]
    assert threads == [None, 4, 8]


def test_check_prints_a_config_that_means_the_same(tmp_path):
    (copy := tmp_path / "copy.yaml").write_text(triptych("check", SAMPLE).stdout)
    assert read_config(copy) == read_config(SAMPLE)


def test_check_prints_utf8_in_any_locale(tmp_path):
    (file := tmp_path / "c.yaml").write_text("version: 1\nmodel: Zoë\n", "utf-8")
    printed = triptych("check", file, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "model: Zoë\n" in printed.stdout


def test_a_stored_config_with_earlier_defaults_written_out_opens():
    stored = """{"version": 1, "model": "org/a", "served_model_name": "a", "cache_per_key": false,
        "parse_special_tokens": false, "limits": {"processed_pixels": 4194304, "frames": 256}}"""
    [model] = parse_config(json.loads(stored)).models
    assert (model.name, model.limits.processed_pixels) == ("a", 4_194_304)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (file := tmp_path / "c.yaml").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert read_config(file) == read_config(SAMPLE)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("modle: x", ":3: modle: unknown key; did you mean model?"),
        ("model: y", ":3: model: this key is also on line 2"),
        ("served_model_name: []", ":3: served_model_name: should be a name, or a list of names"),
        ("adapters: {b: org/b}\nserved_model_name: [a, b]", ":3: adapters.b: the model itself has"),
        (
            "served_model_name: [a, b]\nmodels: {b: org/b}",
            "the top level's model has the name 'b' too",
        ),
        ("threads: '4'", ":3: threads: should be a valid integer, not '4'"),
        ("precision: fp8", ":3: precision: should be 'auto', 'float32'"),
        ("drain_seconds: .nan", ":3: drain_seconds: should be a finite number"),
        ("\tpools:", ":3: found character '\\t'"),
        ("pools: [lm]", ":3: pools: should be a valid dictionary"),
        (
            "pools:\n  lm:\n    replica: 2",
            ":5: pools.lm.replica: unknown key; did you mean replicas",
        ),
        ("pools:\n  lm:\n    replicas: yes", ":5: pools.lm.replicas: should be a number from 0"),
        ("pools:\n  lm:\n    scaling: {kv: 1}", ":5: pools.lm.scaling.kv: unknown key"),
        ("pools:\n  lm:\n  big: {}", ":5: pools.big.role: this key is required"),
        ("pools:\n  Big: {role: lm}", ":4: pools.Big: a pool's name"),
        ("pools:\n  lm: {min_replicas: 0}", "pools.lm.min_replicas: only an encoder pool"),
        ("pools:\n  lm: {min_replicas: 3, max_replicas: 2}", "3 is above max_replicas, 2"),
        ("pools:\n  lm: {replicas: 3, max_replicas: 2}", "3 is above its max_replicas, 2"),
        ("pools:\n  lm: {resources: {gpu: 1}}", "pools.lm.resources.gpu: Ray spells this GPU"),
        ("pools:\n  lm: {resources: {neuron_cores: 0.5}}", "only a whole number"),
        ("pools:\n  lm:\n  store: {replicas: auto}", ":5: pools.store.replicas: a store has no"),
        ("pools:\n  encoder:\n  prefill:", ":5: pools.prefill: a prefill pool needs a decode pool"),
        ("pools:\n  gateway:", ":3: pools: no pool generates"),
        ("pools:\n  prefill: {device: neuron}\n  decode:", "Neuron cannot hand KV over"),
        ("ec: file:///x\npools:\n  lm:\n  store:", ":6: pools.store: a store is used only with"),
        ("cluster_tls: {ca: a, cert: b}", ":3: cluster_tls.key: this key is required"),
        ("cluster_tls: {ca: a, crt: b}", "cluster_tls.crt: unknown key; did you mean cert?"),
        (TLS + "kv_transport: nixl", ":4: kv_transport: nixl cannot be used with cluster_tls"),
        (TLS + "ec: valkey://:pw@host", ":4: ec: valkey:// cannot be used with cluster_tls"),
        (TLS + "ec: file:///x", ":4: ec: file:// cannot be used with cluster_tls"),
        (TLS + "ec: s3://bucket", ":4: ec: s3:// cannot be used with cluster_tls"),
        ("a: &a [*a]", "too large or too deep"),
    ],
)
def test_a_mistake_names_its_place(tmp_path, text, error):
    (file := tmp_path / "c.yaml").write_text(f"version: 1\nmodel: x\n{text}\n")
    with pytest.raises(SetupError) as raised:
        read_config(file)
    assert str(raised.value).startswith(str(file))
    assert error in str(raised.value)


@pytest.mark.parametrize(
    ("text", "error"),
    [("", "a mapping"), ("model: x", "`version: 1`"), ("version: 2\nnew: 1", "version 1, not 2")],
)
def test_the_version_is_checked_first(tmp_path, text, error):
    (file := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(SetupError, match=error):
        read_config(file)


@given(
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 9), st.binary(max_size=6)), max_size=4)
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, edits):
    data = bytearray(SAMPLE.read_bytes())
    for at, length, junk in edits:
        data[at : at + length] = junk
    (file := tmp_path_factory.getbasetemp() / "damaged.yaml").write_bytes(data)
    with contextlib.suppress(SetupError):
        assert isinstance(read_config(file), ClusterConfig)


def test_the_paths_of_cluster_tls_become_absolute_and_stay_links(tmp_path):
    (tmp_path / "ca").symlink_to("this-month")
    text = "version: 1\nmodel: x\nec: valkeys://host\ncluster_tls: {ca: ./ca, cert: c, key: /k}"
    (file := tmp_path / "c.yaml").write_text(text)
    expected = {"ca": str(tmp_path / "ca"), "cert": str(Path.cwd() / "c"), "key": "/k"}
    assert dict(read_config(file).cluster_tls) == expected


def test_pools_must_suit_the_model(text_model, vision_model):
    def pools(model, *names):
        config = parse_config({"model": str(model), "pools": dict.fromkeys(names)})
        return list(map(str, complete_config(config).pools))

    assert pools(vision_model) == ["gateway", "store", "encoder", "lm"]
    assert pools(text_model, "lm") == ["gateway", "lm"]
    with pytest.raises(SetupError, match=r"pools\.encoder: this model is text-only"):
        pools(text_model, "encoder", "lm")
    with pytest.raises(SetupError, match="pools: this model takes media"):
        pools(vision_model, "lm")
    with pytest.raises(SetupError, match="pools: no pool generates"):
        pools(vision_model, "encoder")


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        ({"pools": {"encoder": {"replicas": 3, "scaling": {"queue_seconds": 1}}, "lm": {}}}, ""),
        ({"pools": {"encoder": {"threads": 1}, "lm": {}}}, "encoder"),
        ({"kv_cache_mb": 64}, "lm"),
        ({"precision": "int8"}, "encoder lm"),
        ({"http_port": 8001}, "gateway"),
        ({"limits": {"request_mb": 1}}, "gateway"),
        ({"limits": {"requests": 1}, "chat_template": "{{ 1 }}"}, ""),
        ({"log_format": "json"}, "gateway store encoder lm"),
    ],
)
def test_a_change_replaces_only_the_pools_that_read_it(vision_model, change, replaced):
    base = {"model": str(vision_model), "precision": "float32"}
    old, new = (
        Release.of(complete_config(parse_config(fields))) for fields in (base, base | change)
    )
    assert [str(n) for n in old.pools if old.revisions[n] != new.revisions[n]] == replaced.split()
