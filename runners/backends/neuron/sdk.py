"""All that we ask of NxD Inference 0.9 and torch-neuronx: to compile, cache, load and call."""

import fcntl
import importlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor

from triptych.runners.backends.neuron.support import MODELS, TAKES_PIXELS
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.disk_cache import cache_home
from triptych.runners.loading.layout import WeightLayout

PACKAGE = "neuronx_distributed_inference"
GLOBAL_TOP_K = 256
SMALLEST_BUCKET = 128


@dataclass(frozen=True)
class CompileShape:
    """The sizes and the type that are fixed when a model is compiled."""

    slots: int
    length: int
    degree: int
    dtype: torch.dtype

    @property
    def buckets(self) -> list[int]:
        doubling = (SMALLEST_BUCKET << step for step in range(self.length.bit_length()))
        return [*(size for size in doubling if size < self.length), self.length]


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SetupError(f"a neuron pool needs AWS's Neuron SDK on its node: {error}") from None


def _compiled(family: WeightLayout, settings: object, compile_into: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for a model with these settings, and compiles it if it is missing.

    Replicas that share a cache compile once between them. Only a whole result is ever found.
    """
    compiler = getattr(_import("neuronxcc"), "__version__", "")
    key = blake3(repr((family.checkpoint.digest, compiler, settings)).encode()).hexdigest(12)
    folder = cache_home() / "triptych" / "neuron" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(partial_ := folder.with_suffix(".partial"), ignore_errors=True)
            partial_.mkdir()
            compile_into(partial_)
            partial_.rename(folder)
    return folder


def load_model(family: WeightLayout, shape: CompileShape) -> Callable[..., Any]:
    """Compiles and loads an LM, and returns its `forward`, which takes keywords."""
    kind, path = family.model_type, str(family.checkpoint.folder)
    model_class = getattr(_import(f"{PACKAGE}.models.{kind}.modeling_{kind}"), MODELS[kind])
    config_class = model_class.get_config_cls()
    common = {"tp_degree": shape.degree, "torch_dtype": shape.dtype, "enable_bucketing": True}
    sampling = {}
    if kind != TAKES_PIXELS:  # That model's forward can return tokens or logits, but not both.
        sampler = _import(f"{PACKAGE}.models.config").OnDeviceSamplingConfig
        on_device = sampler(do_sample=True, dynamic=True, global_topk=GLOBAL_TOP_K)
        sampling = {"on_device_sampling_config": on_device, "output_logits": True}
    neuron_config = partial(config_class.get_neuron_config_cls(), ctx_batch_size=1, **common)
    configs = [
        neuron_config(
            batch_size=shape.slots,
            tkg_batch_size=shape.slots,
            is_continuous_batching=True,
            seq_len=shape.length,
            max_context_length=shape.length,
            buckets=shape.buckets,
            context_encoding_buckets=shape.buckets,
            token_generation_buckets=shape.buckets,
            **sampling,
        )
    ]
    if takes_embeddings := family.encoder_prefixes and kind != TAKES_PIXELS:
        # The SDK always compiles its own tower. We never call it, so it is as small as it can be.
        tower = neuron_config(batch_size=1, seq_len=SMALLEST_BUCKET, buckets=[SMALLEST_BUCKET])
        configs.append(tower)
    reader = _import(f"{PACKAGE}.utils.hf_adapter").load_pretrained_config(path)
    model = model_class(path, config_class(*configs, load_config=reader))
    settings = _import(f"{PACKAGE}._version").__version__, shape
    model.load(f"{_compiled(family, settings, lambda folder: model.compile(f'{folder}/'))}/")
    if takes_embeddings:  # The model's own forward takes pixels; its base class takes embeddings.
        base = _import(f"{PACKAGE}.models.image_to_text_model_base").NeuronBaseForImageToText
        return partial(base.forward, model)
    return partial(model_class.forward, model)


def load_traced(
    family: WeightLayout, settings: object, make: Callable[[], torch.nn.Module], example: Tensor
) -> Callable[[Tensor], Tensor]:
    """Returns the module from `make`, compiled for inputs of the example's shape."""
    trace = _import("torch_neuronx").trace

    def compile_into(folder: Path) -> None:
        torch.jit.save(trace(make(), example), folder / "tower.pt")

    path = _compiled(family, settings, compile_into) / "tower.pt"
    loaded: Callable[[Tensor], Tensor] = torch.jit.load(path)  # type: ignore[no-untyped-call]
    return loaded
