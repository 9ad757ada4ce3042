"""Three clusters, one for each kind of store. Between them they have every role."""

import json
import os
import shutil
from pathlib import Path

import pytest

from . import checkpoint
from .facts import DATA
from .processes import MODEL, served


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return checkpoint.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def adapter(tmp_path_factory):
    return checkpoint.write_adapter(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="package")
def apart(model):
    """Made by flags: encoders, prefill and decode apart, with the built-in store."""
    pools = ("--topology", "e-p-d", "--encoders", 2)
    sizes = ("--threads", 1, "--kv-cache-mb", 2, "--context-length", 1024, "--store-mb", 8)
    with served(
        model, "--served-model-name", MODEL, "--precision", "float32", *pools, *sizes
    ) as it:
        yield it


@pytest.fixture(scope="package")
def store_folder(tmp_path_factory):
    return shutil.copytree(DATA / "store", tmp_path_factory.mktemp("files") / "store")


@pytest.fixture(scope="package")
def upgraded(model, store_folder):
    """The default topology, on a file:// store that the release filled."""
    flags = ("--precision", "float32", "--threads", 1, "--kv-cache-mb", 2)
    with served(model, "--ec", f"file://{store_folder}?max_mb=8", *flags) as it:
        yield it


@pytest.fixture(scope="package")
def plug_in_path(tmp_path_factory):
    """A PYTHONPATH on which the plug-in is an installed package."""
    site = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name("shelf_plug_in.py"), site)
    (info := site / "shelf-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shelf\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[triptych.ec_connectors]\nshelf = shelf_plug_in:open_shelf\n"
    )
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))


@pytest.fixture(scope="package")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(scope="package")
def configured(model, adapter, shelf, plug_in_path, tmp_path_factory):
    """Made by a config file: an LM with its own encoder, and the plug-in for a store."""
    file = tmp_path_factory.mktemp("config") / "cluster.yaml"
    config = {
        "version": 1,
        "model": os.path.relpath(model, file.parent),
        "served_model_name": "overruled",
        "precision": "float32",
        "ec": f"shelf://{shelf}",
        "adapters": {"tuned": str(adapter)},
        "context_length": 512,
        "limits": {"media": 2, "request_mb": 0.25},
        "threads": 2,
        "kv_cache_mb": 2,
        "pools": {"both": {"role": "lm", "with_encoder": True, "threads": 1, "kv_cache_mb": 1}},
    }
    file.write_text(json.dumps(config))
    with served("--config", file, "--served-model-name", MODEL, PYTHONPATH=plug_in_path) as it:
        yield it
