"""All that we ask of NxD Inference and torch-neuronx: to compile, cache, load and call."""

import fcntl
import importlib
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor

from triptych.runners.backends.neuron.compile_options import CompileShape, neuron_configs
from triptych.runners.backends.neuron.support import (
    MODELS,
    NO_PICTURES,
    TAKES_EMBEDDINGS,
    TAKES_PIXELS,
)
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.disk_cache import cache_home, make_private_folder
from triptych.runners.loading.layout import WeightLayout

log = logging.getLogger(__name__)

PACKAGE = "neuronx_distributed_inference"
# The release whose source our calls are checked against, and the chips that AWS supports it on.
NXD_VERSION = "0.9"
SDK_VERSION = "2.29"
PLATFORMS = ("trn2", "trn3")
COMPILER_VARIABLES = ("NEURON_CC_FLAGS", "NEURON_LOGICAL_NC_CONFIG")


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        cause = f"a neuron pool needs AWS's Neuron SDK {SDK_VERSION} on its node: {error}"
        raise SetupError(cause) from None


def _platform() -> str:
    return str(_import("torch_neuronx.utils").get_platform_target())


def _nxd_version() -> str:
    try:
        return str(importlib.import_module(f"{PACKAGE}._version").__version__)
    except ImportError:  # An encoder can do without it.
        return "none"


def _warn_of_other_sdk(lm: bool) -> None:
    platform = _platform()
    found = _nxd_version()
    if not found.startswith(f"{NXD_VERSION}."):
        message = "Triptych is written for NxD Inference %s (Neuron SDK %s), and this node has %s."
        log.warning(message, NXD_VERSION, SDK_VERSION, found)
    elif lm and platform not in PLATFORMS:
        message = "AWS supports NxD Inference %s only on %s, and this node is %s."
        log.warning(message, NXD_VERSION, " and ".join(PLATFORMS), platform)


def _compiled(family: WeightLayout, settings: object, compile_into: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for a model with these settings, and compiles it if it is missing.

    Replicas that share a cache compile once between them. Only a whole result is ever found.
    """
    compiler = getattr(_import("neuronxcc"), "__version__", "")
    target = compiler, _platform(), *map(os.environ.get, COMPILER_VARIABLES)
    key = blake3(repr((family.checkpoint.digest, target, settings)).encode()).hexdigest(12)
    folder = cache_home() / "triptych" / "neuron" / key
    make_private_folder(folder.parent)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(partial_ := folder.with_suffix(".partial"), ignore_errors=True)
            partial_.mkdir()
            compile_into(partial_)
            partial_.rename(folder)
    return folder


def _tie_head(weights: dict[str, Tensor]) -> None:
    weights["lm_head.weight"] = weights["embed_tokens.weight"].clone()


def _model_class(model_type: str) -> Any:
    package, name = MODELS[model_type]
    model_class = getattr(_import(f"{PACKAGE}.models.{package}.modeling_{package}"), name)
    if model_type != TAKES_EMBEDDINGS:
        return model_class
    base = _import(f"{PACKAGE}.models.image_to_text_model_base").NeuronBaseForImageToText
    methods = {
        "forward": base.forward,  # The model's own takes pixels; its base class takes embeddings.
        "update_state_dict_for_tied_weights": staticmethod(_tie_head),  # The SDK leaves it out.
    }
    return type(name, (model_class,), methods)


def load_model(
    family: WeightLayout, shape: CompileShape, decoder_keys: Mapping[str, object]
) -> Callable[..., Any]:
    """Compiles and loads an LM, and returns its `forward`, which takes keywords.

    `decoder_keys` replace what the SDK itself reads from the decoder's config.
    """
    if family.model_type == TAKES_EMBEDDINGS and _nxd_version().startswith("0.8."):
        raise SetupError(f"{family.model_type} fails on NxD Inference 0.8; use SDK {SDK_VERSION}")
    if family.model_type == TAKES_PIXELS:
        log.warning("Only text is served: %s.", NO_PICTURES)
    _warn_of_other_sdk(lm=True)
    path = str(family.checkpoint.folder)
    model_class = _model_class(family.model_type)
    read_config = _import(f"{PACKAGE}.utils.hf_adapter").load_pretrained_config(path)

    def load_config(config: Any) -> None:
        read_config(config)
        vars(getattr(config, "text_config", config)).update(decoder_keys)
        config.tie_word_embeddings = decoder_keys["tie_word_embeddings"]

    config_class = model_class.get_config_cls()
    options = neuron_configs(family.model_type, shape)
    parts = [config_class.get_neuron_config_cls()(**keywords) for keywords in options]
    model = model_class(path, config_class(*parts, load_config=load_config))

    def compile_into(folder: Path) -> None:
        # The SDK first empties its working folder, which by default all on a host would share.
        os.environ["BASE_COMPILE_WORK_DIR"] = f"{folder}/work/"
        model.compile(f"{folder}/")
        shutil.rmtree(folder / "work", ignore_errors=True)

    model.load(f"{_compiled(family, (_nxd_version(), options, decoder_keys), compile_into)}/")
    return partial(model_class.forward, model)


def load_traced(
    family: WeightLayout, settings: object, make: Callable[[], torch.nn.Module], example: Tensor
) -> Callable[[Tensor], Tensor]:
    """Returns the module from `make`, compiled for inputs of the example's shape."""
    _warn_of_other_sdk(lm=False)
    trace = _import("torch_neuronx").trace

    def compile_into(folder: Path) -> None:
        torch.jit.save(trace(make(), example), folder / "tower.pt")

    path = _compiled(family, settings, compile_into) / "tower.pt"
    loaded: Callable[[Tensor], Tensor] = torch.jit.load(path)  # type: ignore[no-untyped-call]
    return loaded
