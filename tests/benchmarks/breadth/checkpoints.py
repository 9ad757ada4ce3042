"""Writes checkpoints with random weights, and keeps them in a folder between runs."""

import functools
import hashlib
import json
import shutil
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.gpu.checkpoints import fill_vocabulary, write_lora
from support import packing, retrieval
from support.checkpoint_writer import Architecture, merged, model_class, read_config
from triptych.runners.loading.checkpoint import Checkpoint

REVISION = 1  # Raise it when this file writes other weights, so that kept ones are replaced.
SPREAD = 0.02
# What a layer adds is so small that a token's own embedding chooses its experts. Otherwise
# attention would make all rows alike, and they would crowd into a few experts.
OUTPUT_SPREAD = SPREAD / 64
OUTPUT_MODULES = ("o_proj", "out_proj", "down_proj")
# Matrices repeat a random block. Its length is a prime, so no two of their rows are the same.
BLOCK_VALUES = 1_000_003
LORA_RANK = 16


@dataclass(frozen=True)
class HubModel:
    """A small model with its real weights."""

    name: str

    def folder(self, cache):
        return Checkpoint.open(self.name).folder


@dataclass(frozen=True)
class RandomModel:
    architecture: Architecture
    quantization: dict | None = None  # A form of support/packing.py.
    pooling: str = ""  # For an embedder.
    has_adapter: bool = False
    has_whole_tokenizer: bool = False  # Only a grammar reads the vocabulary's words.

    def folder(self, cache):
        """Writes the checkpoint, unless the cache has it."""
        digest = hashlib.sha256(f"{REVISION} {self}".encode()).hexdigest()[:12]
        folder = cache / f"{self.architecture.traits['model_type']}-{digest}"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            self._write(partial)
            partial.rename(folder)
        return folder

    def _write(self, folder):
        config = self._write_small_files(folder)
        model = self._empty_model(folder)
        config["architectures"] = [type(model).__name__]
        tensors = _random_tensors(_shapes(model))
        if self.quantization:
            tensors = _packed(tensors, self.quantization)
            config["quantization_config"] = self.quantization
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        retrieval.write_json(folder, "config.json", config)
        if self.pooling:
            retrieval.add_pooling(folder, self.pooling)
        if self.has_whole_tokenizer:
            fill_vocabulary(folder, config["vocab_size"])
        if self.has_adapter:
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            write_lora(folder / "adapter", shapes, LORA_RANK, _random)

    def _write_small_files(self, folder):
        """The LM head is tied to the embeddings where the class allows. That saves gigabytes, and
        changes no step's work."""
        architecture = self.architecture
        words = architecture.write_tokenizer(folder)
        config = merged(architecture.traits, {"dtype": "bfloat16"})
        config |= {key: words.convert_tokens_to_ids(name) for key, name in architecture.ids.items()}
        for part in (config, config.get("text_config", config)):
            part |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
            part["tie_word_embeddings"] = config["model_type"] != "mllama"
        for name, content in (architecture.files | {"config.json": config}).items():
            (folder / name).write_text(json.dumps(content))
        return config

    def _empty_model(self, folder):
        config = read_config(folder)
        kind = transformers.MODEL_MAPPING[type(config)] if self.pooling else model_class(config)
        with torch.device("meta"):
            return kind(config)


def _shapes(model):
    """Returns the tensors' shapes, by the names under which transformers saves them."""
    tied = model.all_tied_weights_keys
    own = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    shapes = {name: tensor.shape for name, tensor in revert_weight_conversion(model, own).items()}
    if model.config.model_type == "qwen3_vl_moe":  # Qwen publishes [expert, input, output].
        stacks = (name for name in own if ".experts." in name)
        shapes |= {name: own[name].mT.shape for name in stacks}
    if model.config.model_type in ("gemma3", "llava", "llava_next"):  # As published, for vLLM.
        nested = "vision_tower.vision_model."
        shapes = {name.replace("vision_tower.", nested): shape for name, shape in shapes.items()}
    return shapes


def _random(shape, spread=SPREAD):
    return (torch.randn(shape) * spread).bfloat16()


def _random_tensors(shapes):
    torch.manual_seed(0)
    tensors = {name: _vector(name, shape) for name, shape in shapes.items() if len(shape) < 2}
    matrices = {name: shape for name, shape in shapes.items() if name not in tensors}
    outputs = {n: s for n, s in matrices.items() if any(part in n for part in OUTPUT_MODULES)}
    others = {name: shape for name, shape in matrices.items() if name not in outputs}
    return tensors | _tiled(outputs, OUTPUT_SPREAD) | _tiled(others, SPREAD)


def _vector(name, shape):
    if name.endswith(("bias", "A_log")):
        return _random(shape, OUTPUT_SPREAD)
    bounds = {"min": -100, "max": 100}  # Gemma 4's towers clamp with these.
    return torch.full(shape, bounds.get(name.rpartition("_")[2], 1), dtype=torch.bfloat16)


def _tiled(shapes, spread):
    """The matrices overlap in one array, so all of them take the memory of the largest."""
    block = _random(BLOCK_VALUES, spread).view(torch.int16).numpy()
    largest = max((shape.numel() for shape in shapes.values()), default=0)
    values = np.resize(block, largest + len(shapes))
    return {
        name: torch.from_numpy(values[start:][: shape.numel()]).view(torch.bfloat16).view(shape)
        for start, (name, shape) in enumerate(shapes.items())
    }


def _packed(tensors, form):
    @functools.cache
    def pack(shape, spread):
        return packing.quantizer(form)(_random(shape, spread).float(), form)[0]

    packed = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        parts = {kind: tensor}
        if packing.LINEAR.search(name):
            parts = pack(tensor.shape, OUTPUT_SPREAD if module.endswith(OUTPUT_MODULES) else SPREAD)
        packed |= {f"{module}.{kind}": part.contiguous().clone() for kind, part in parts.items()}
    return packed
