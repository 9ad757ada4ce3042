"""A tokenizer is the one that transformers loads, in a child process if need be."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers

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


@pytest.mark.parametrize(
    ("model_type", "byte_level", "fixed"),
    [("mistral3", True, True), ("llama", True, False), ("mistral", False, False)],
)
def test_only_mistrals_large_vocabulary_gets_its_pattern_fixed(
    tmp_path, model_type, byte_level, fixed
):
    """Mistral's own pattern keeps 'The together. The published one takes 'T for a contraction."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "▁", "'T", "Th", "The", "'The"]
    pieces += [f"unused{number}" for number in range(100_000)]
    merges = [("T", "h"), ("Th", "e"), ("'", "The"), ("'", "T")]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges))
    if byte_level:
        split = pre_tokenizers.Split(tokenizers.Regex(r"(?i:'t)| ?\p{L}+"), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    config = {"model_type": model_type, "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    published = backend.encode("'The end").ids
    mended = [pieces.index(piece) for piece in ("'The", "Ġ", "e", "n", "d")]
    assert published != mended
    assert Tokenizer(Checkpoint(tmp_path)).encode("'The end") == (mended if fixed else published)
