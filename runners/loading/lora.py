"""Reads PEFT's LoRA adapters into our own form, with a part for each role. Imports no torch.

A part is a msgpack map from a linear module's name to its `scale`, and its `down` and `up`
matrices, each as safetensors describes a tensor: `dtype`, `shape` and `data`.
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from safetensors import SafetensorError, deserialize

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.hub import download, split_revision
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.loading.lora_options import check_lora_options

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# For each type of weight: an integer of its size, and the bits that NaN and infinity have set.
_EXPONENTS = {"F32": ("<u4", 0x7F80_0000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}

LoraModules = dict[str, dict[str, Any]]


def _folder(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    if not source or source.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {source}")
    return download(source, [CONFIG, WEIGHTS])


def adapter_at_commit(source: str) -> str:
    """Returns NAME@COMMIT for a hub adapter, which means the same on every node. A folder stays."""
    if Path(source).is_dir():
        return source
    return f"{split_revision(source)[0]}@{_folder(source).name}"


def read_peft_adapter(source: str, family: WeightLayout, max_bytes: int) -> dict[str, bytes]:
    """Reads an adapter from a folder or the hub into an "encoder" part, an "lm" part, or both."""
    folder = _folder(source)
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
        if (size := (folder / WEIGHTS).stat().st_size) > max_bytes:
            raise SetupError(f"{WEIGHTS} has {size >> 20} MiB, too many (limits.adapter_mb)")
        modules = _modules(config, dict(deserialize((folder / WEIGHTS).read_bytes())), family)
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, re.error, SafetensorError) as error:
        raise SetupError(f"{folder} is not a PEFT adapter: {error!r:.200}") from None
    check_lora_shapes(modules, family)
    parts: dict[str, LoraModules] = defaultdict(dict)
    for name, module in sorted(modules.items()):
        parts["encoder" if name.startswith(family.encoder_prefixes) else "lm"][name] = module
    return {part: msgpack.packb(members) for part, members in parts.items()}


def unpack_lora(part: bytes) -> LoraModules:
    return dict(msgpack.unpackb(part))


def lora_ranks(part: bytes) -> dict[str, int]:
    return {name: module["down"]["shape"][0] for name, module in unpack_lora(part).items()}


def _modules(config: dict[str, Any], tensors: dict[str, Any], family: WeightLayout) -> LoraModules:
    check_lora_options(config)
    modules: LoraModules = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        match = _TENSOR.fullmatch(name)
        if not match or len(tensor["shape"]) != 2 or tensor["dtype"] not in _EXPONENTS:
            raise SetupError(f"only linear modules can be adapted, and it has {name:.200}")
        integer, exponent = _EXPONENTS[tensor["dtype"]]
        if (np.frombuffer(tensor["data"], integer) & exponent == exponent).any():
            raise SetupError(f"{name:.200} has NaN or infinite weights")
        module = modules[family.rename(match[1])]
        module["down" if match[2] == "A" else "up"] = dict(sorted(tensor.items()))
        if match[2] == "A":
            alphas = (config.get("alpha_pattern") or {}).items()
            own = (alpha for key, alpha in alphas if re.fullmatch(rf"(.*\.)?({key})", match[1]))
            rank = max(1, tensor["shape"][0])
            divisor = math.sqrt(rank) if config.get("use_rslora") else rank
            module["scale"] = next(own, config["lora_alpha"]) / divisor
            if not math.isfinite(module["scale"]):
                raise SetupError(f"the alpha of {match[1]:.200} is not a finite number")
    if not modules:
        raise SetupError("the adapter has no weights")
    return modules


def check_lora_shapes(modules: LoraModules, family: WeightLayout) -> None:
    shapes = family.linear_shapes()
    for name, module in modules.items():
        if name not in shapes:
            raise SetupError(f"the model has no linear module {name:.200} that can be adapted")
        down, up = (module.get(half, {}).get("shape", (0, 0)) for half in ("down", "up"))
        if (up[0], down[1]) != shapes[name] or not 0 < down[0] == up[1]:
            raise SetupError(f"the adapter is for another model: {name} is not {shapes[name]}")
