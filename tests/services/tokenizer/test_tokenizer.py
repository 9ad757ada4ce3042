"""A process that has not imported transformers asks for its tokenizer in a child process."""

import os
import shutil
import subprocess
import sys

import pytest

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.tokenizer.tokenizer import Tokenizer

LOAD = """
import pathlib, sys
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.tokenizer.tokenizer import Tokenizer
tokens = Tokenizer(Checkpoint(pathlib.Path(sys.argv[1]))).encode("A red rocket")
print(tokens, sorted({"torch", "transformers"} & set(sys.modules)))
"""


def load_in_a_new_process(folder, tmp_path):
    command = [sys.executable, "-c", LOAD, folder]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_a_first_load_imports_neither_transformers_nor_torch(text_model, tmp_path):
    expected = Tokenizer(Checkpoint(text_model)).encode("A red rocket")
    assert load_in_a_new_process(text_model, tmp_path).stdout == f"{expected} []\n"


def test_a_broken_tokenizer_gives_the_same_error_from_a_child(text_model, tmp_path):
    folder = shutil.copytree(text_model, tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match="cannot load the tokenizer in") as raised:
        Tokenizer(Checkpoint(folder))
    assert load_in_a_new_process(folder, tmp_path).stderr.endswith(f"SetupError: {raised.value}\n")


def test_a_child_that_crashes_is_reported(text_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delitem(sys.modules, "transformers")
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(SetupError, match=r"cannot read .* ended with status 1"):
        Tokenizer(Checkpoint(text_model))
