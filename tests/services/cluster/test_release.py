"""What a release knows of a checkpoint, and which pools a change to its files replaces."""

import shutil

import pytest

from triptych.runners.interface.precision import Precision
from triptych.runners.models.registry import open_model
from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.release import Release
from triptych.services.config.validation import parse_config
from triptych.services.runtime.identity import compatibility_id, model_identity


def release_of(folder):
    return Release.of(complete_config(parse_config({"model": str(folder), "precision": "float32"})))


@pytest.mark.parametrize(
    ("file", "replaced"),
    [
        ("chat_template.jinja", ["lm"]),
        ("generation_config.json", ["lm"]),
        ("additional_chat_templates/tool_use.jinja", ["lm"]),
        ("tokenizer_config.json", ["encoder", "lm"]),
        ("README.md", []),
    ],
)
def test_a_changed_file_replaces_the_pools_that_read_it(vision_model, tmp_path, file, replaced):
    old = release_of(folder := shutil.copytree(vision_model, tmp_path / "model"))
    (folder / file).parent.mkdir(exist_ok=True)
    with (folder / file).open("a") as opened:
        opened.write("\n")
    new = release_of(folder)
    assert [
        str(name) for name in old.revisions if old.revisions[name] != new.revisions[name]
    ] == replaced
    assert old.models[""].compatibility_id == new.models[""].compatibility_id


def test_a_summary_stands_for_the_weights(vision_model, tmp_path):
    bare = tmp_path / "bare"
    shutil.copytree(vision_model, bare, ignore=shutil.ignore_patterns("*.safetensors"))
    whole = open_model(str(vision_model))
    summarized = open_model(str(bare), summary=release_of(vision_model).models[""].weights)
    for identity in (model_identity, compatibility_id):
        assert identity(summarized, Precision.FLOAT32) == identity(whole, Precision.FLOAT32)
    assert summarized.linear_shapes() == whole.linear_shapes()


def test_a_mirrors_address_goes_wherever_its_token_does(vision_model, monkeypatch):
    hub = {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_TOKEN": "secret"}
    for name, value in hub.items():
        monkeypatch.setenv(name, value)
    release = release_of(vision_model)
    for pool in release.pools.values():
        assert hub.items() <= release.environment_for(pool.role).items()
