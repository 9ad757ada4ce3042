"""Our calls through NxD Inference's own source, under the transformers that it needs.

TRIPTYCH_NXD_PATH lists the source's `src` folder and a folder with transformers 4.57, as PYTHONPATH
would. It runs on a CPU with tiny models, and torch's own tracer stands in for torch-neuronx:

    git clone https://github.com/aws-neuron/neuronx-distributed-inference nxd
    git -C nxd checkout 4bcdc54
    pip install --no-deps --target old transformers==4.57.* 'huggingface-hub<1' tokenizers==0.22.*
    TRIPTYCH_NXD_PATH=$PWD/nxd/src:$PWD/old pytest THIS_FILE

With TRIPTYCH_PUBLISHED, it also checks that transformers 4.57 and 5 read publishers' configs alike.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import neuron_cases, nxd
from support.checkpoint_writer import PUBLISHED
from support.neuron_cases import CASES, SMALL
from triptych.runners.backends.neuron import sdk

NXD_PATH = os.environ.get("TRIPTYCH_NXD_PATH")
pytestmark = pytest.mark.skipif(not NXD_PATH, reason="TRIPTYCH_NXD_PATH is not set")

PUBLISHED_MODELS = (
    "meta-llama--Llama-3.1-8B-Instruct",
    "meta-llama--Llama-3.2-11B-Vision-Instruct",
    "Qwen--Qwen3-VL-4B-Instruct",
    "RedHatAI--Qwen3-32B-quantized.w4a16",
    "llava-hf--llava-1.5-7b-hf",
)
DESCRIBE = """
import dataclasses, json, pathlib, sys, transformers
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.registry import create_family

def describe(folder):
    family = create_family(Checkpoint(pathlib.Path(folder)))
    spec, decoder = family.encoder_spec, dataclasses.replace(family.decoder, raw={})
    rope = sorted(decoder.rope.items())
    return [family.tier, rope, repr(dataclasses.replace(decoder, rope={})), spec and spec.version]

print(json.dumps([transformers.__version__[0], [*map(describe, sys.argv[1:])]]))
"""


def run_python(*arguments, cache, with_sdk=True):
    path = os.pathsep.join([NXD_PATH] * with_sdk + sys.path)
    variables = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Gives each case's checkpoint, and the answers from the SDK's source."""
    root = tmp_path_factory.mktemp("nxd")
    cases = {
        name: (neuron_cases.write(name, root / name), pools, SMALL, neuron_cases.requests_for(name))
        for name, (_, pools) in CASES.items()
    }
    (file := root / "cases").write_bytes(pickle.dumps(cases))
    run_python("-m", "support.nxd_source", file, cache=root)
    return {name: (root / name, given) for name, given in pickle.loads(file.read_bytes()).items()}


@pytest.mark.parametrize("name", CASES)
def test_the_source_gives_the_tokens_of_the_double(name, served, monkeypatch, tmp_path):
    """test_serving.py holds the double's to the CPU's, on the same cases."""
    monkeypatch.setattr(sdk, "cache_home", lambda: tmp_path)
    nxd.install(monkeypatch)
    folder, given = served[name]
    assert given == neuron_cases.answers(folder, CASES[name][1], neuron_cases.requests_for(name))


@pytest.mark.skipif(not PUBLISHED, reason="TRIPTYCH_PUBLISHED is not set")
def test_both_versions_of_transformers_read_published_configs_alike(tmp_path):
    folders = [shutil.copytree(Path(PUBLISHED, name), tmp_path / name) for name in PUBLISHED_MODELS]
    # Mistral's text models have the config that these two have for their decoders.
    for name in (
        "llava-hf--llava-v1.6-mistral-7b-hf",
        "mistralai--Mistral-Small-3.1-24B-Instruct-2503",
    ):
        text = json.loads(Path(PUBLISHED, name, "config.json").read_text())["text_config"]
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(text))
        folders.append(folder)
    old, new = (
        json.loads(run_python("-c", DESCRIBE, *folders, cache=tmp_path, with_sdk=with_sdk))
        for with_sdk in (True, False)
    )
    assert (old[0], new[0]) == ("4", "5")
    assert old[1] == new[1]
