"""The `models`, `slo` and `devices` keys."""

import json
import re

import pytest

from support.processes import triptych
from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.release import Release
from triptych.services.config.file import read_config
from triptych.services.config.spelling import spell
from triptych.services.config.validation import parse_config

SEVERAL = """
model: org/top
context_length: 99
threads: 3
limits: {requests: 7, media: 2}
slo: {ttft_seconds: 2}
models:
  short: ./near
  long:
    model: org/long
    threads: 5
    limits: {requests: 9}
    adapters: {tuned: ./tuned}
    slo: {token_seconds: 0.1}
    devices: 6
    pools: {encoder: {replicas: auto}, lm: {}}
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (file := tmp_path / "c.yaml").write_text(f"version: 1\n{text.lstrip()}")
        return read_config(file)

    return read


def test_a_model_inherits_all_but_what_is_about_the_top_levels_own(read, tmp_path):
    top, short, long = read(SEVERAL).models
    assert [each.threads for each in (top, short, long)] == [3, 3, 5]
    assert [(each.limits.requests, each.limits.media) for each in (short, long)] == [(7, 2), (9, 2)]
    assert (short.context_length, short.slo, long.slo.ttft_seconds) == (None, None, None)
    assert (short.model, long.adapters) == (f"{tmp_path}/near", {"tuned": f"{tmp_path}/tuned"})
    assert list(map(str, long.pools)) == ["long.encoder", "long.lm"]


@pytest.mark.parametrize("text", [SEVERAL, "models: {a: org/a}\npools: {gateway: {replicas: 2}}"])
def test_it_means_the_same_once_printed_or_stored(read, tmp_path, text):
    config = read(text)
    assert parse_config(json.loads(json.dumps(spell(config)))) == config
    (copy := tmp_path / "copy.yaml").write_text(triptych("check", tmp_path / "c.yaml").stdout)
    assert read_config(copy) == config


AUTO = "model: m\npools: {lm: {min_replicas: 2, tensor_parallel: 2}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: {}", "model: this key is required"),
        ("models:\n  a: {}", ":3: models.a.model: this key is required"),
        ("models:\n  Big/One: m", ":3: models.Big/One: a model's key is"),
        ("models:\n  a:\n    model: m\n    thread: 1", ":5: models.a.thread: unknown key; did you"),
        ("models:\n  a: {model: m, http_port: 1}", "models.a.http_port: all models share this key"),
        ("models:\n  a: {model: m, limits: {values: 1}}", "limits.values: all models share"),
        ("models:\n  a: {model: m, pools: {lm: {replica: 1}}}", "did you mean replicas?"),
        ("models:\n  a: {model: m, pools: {decode: {}}}", "models.a.pools.decode: a decode pool"),
        ("models:\n  a: {model: m, pools: {gateway: {}}}", "list it at the top level"),
        ("models: {a: m}\npools: {lm: {}}", ":3: pools.lm: the top level has no `model`"),
        ("models: {a: m}\nslo: {ttft_seconds: 1}", ":3: slo: the top level has no `model`"),
        ("model: m\nmodels: {a: m@v2}", "the top level's model has the name 'm' too"),
        ("models: {a: m, b: {model: n, adapters: {a: x}}}", "models.a has the name 'a' too"),
        ("model: m\nslo: {}", ":3: slo: set ttft_seconds, token_seconds or both"),
        ("model: m\nslo:\n  ttft_seconds: 0", ":4: slo.ttft_seconds: should be greater than 0"),
        (
            "model: m\nslo:\n  token_seconds: 50ms",
            ":4: slo.token_seconds: should be a valid number",
        ),
        ("model: m\nslo: {ttft: 1}", "slo.ttft: unknown key"),
        (f"{AUTO}devices: 8", ":4: devices: sharing devices between pools needs an `slo`"),
        (f"{AUTO}devices: 3\nslo: {{ttft_seconds: 1}}", "devices: the pools take at least 4"),
        ("model: m\ndevices: 3\nslo: {ttft_seconds: 1}", "no pool has `replicas: auto`"),
    ],
)
def test_a_mistake_names_its_place(read, text, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read(text)


def test_a_model_that_is_wrong_is_named_by_its_key(text_model):
    with pytest.raises(SetupError, match=r"^models\.b\.pools\.encoder: this model is text-only"):
        pools = {"encoder": {}, "lm": {}}
        complete_config(parse_config({"models": {"b": {"model": str(text_model), "pools": pools}}}))
    with pytest.raises(SetupError, match=r"^models\.b: .*/nowhere"):
        complete_config(parse_config({"model": str(text_model), "models": {"b": "/nowhere"}}))


def test_a_change_to_one_model_replaces_no_other_pool(vision_model, text_model):
    def revisions(**fields):
        release = Release.of(complete_config(parse_config({"model": str(vision_model)} | fields)))
        return {str(pool): revision for pool, revision in release.revisions.items()}

    alone, text = revisions(), {"model": str(text_model), "precision": "float32"}
    both = revisions(models={"text": text})
    assert both == alone | {"text.lm": both["text.lm"]}
    gateways_keys = {
        "limits": {"requests": 1},
        "slo": {"ttft_seconds": 1},
        "chat_template": "{{ 1 }}",
    }
    assert revisions(models={"text": text | gateways_keys}, slo={"ttft_seconds": 3}) == both
    changed = revisions(models={"text": text | {"precision": "int8"}})
    assert [name for name in both if changed[name] != both[name]] == ["text.lm"]
