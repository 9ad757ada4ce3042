"""Loads one role's part of a model through transformers, and moves its products to our kernels."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from triptych.runners.backends.interface import Projection
from triptych.runners.interface.errors import SetupError
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.loading.inquiry import one_line
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.loading.model_config import auto_config
from triptych.runners.models.transformers_tier.architecture import model_class, refusal
from triptych.runners.models.transformers_tier.modules import (
    KernelExperts,
    KernelLinear,
    LinearFactory,
)

ROUTERS = ("gate", "router")  # A module of this name stays in float32 under int8 and int4.


@contextlib.contextmanager
def refusing(config: Any, doing: str) -> Iterator[None]:
    """Turns whatever transformers' code raises into the model's refusal."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise refusal(
            config, f"{doing} failed: {type(error).__name__}: {one_line(error)}"
        ) from error


class _ReachedError(Exception):
    """Ends a forward pass early, and carries what a module was given."""


def _stop(_: nn.Module, arguments: Any, options: dict[str, Any]) -> NoReturn:
    raise _ReachedError(arguments, options)


def run_until(model: Any, module: nn.Module, name: str, **inputs: Any) -> tuple[Any, ...]:
    """Runs a model up to one of its modules, and returns that module's arguments and keywords."""
    with module.register_forward_pre_hook(_stop, with_kwargs=True):
        try:
            model(**inputs, use_cache=False)
        except _ReachedError as reached:
            return reached.args
    raise ValueError(f"it never calls its {name}")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers would list every tensor of the other role as unexpected."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def load_model(
    layout: WeightLayout, weights: WeightLoader, prune: Callable[[Any], None], packs_all: bool
) -> Any:
    """Returns the model on the kernels' device. `prune` removes the other role's modules first.

    The checkpoint's packed modules always run on our kernels. With `packs_all` so does the LM head,
    and on a CPU every other linear module.
    """
    config = auto_config(layout.checkpoint.folder)
    kernels = weights.kernels
    vars(config).pop("quantization_config", None)
    kind = model_class(config)[0]
    make = LinearFactory(kernels)
    on_cpu = kernels.device.type == "cpu"

    packed: dict[str, nn.Module] = {}  # The modules that transformers is kept from loading.

    def build(model: Any, *arguments: Any, **options: Any) -> None:
        kind.__init__(model, *arguments, **options)
        prune(model)
        for name, module in list(model.named_modules()):
            if _is_packed(module, weights, layout.rename(name)):
                packed[name] = module
                model.set_submodule(name, nn.Identity())

    # transformers finds a class's renames by its name and its module.
    partial_kind: Any = type(
        kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__}
    )
    with _quietly(), refusing(config, "loading it"):
        model, report = partial_kind.from_pretrained(
            layout.checkpoint.folder,
            config=config,
            dtype="auto" if on_cpu else kernels.dtype,  # A CPU's kernels keep bfloat16 as it is.
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
    _check_report(model, report, bool(layout.quantization.name))
    for name, module in packed.items():
        model.set_submodule(name, _from_checkpoint(module, weights, layout.rename(name), make))
    head = model.get_output_embeddings()
    # By name, so that each module's weights are let go as soon as it is replaced.
    for name in [name for name, _ in model.named_modules()][:0:-1] if packs_all else ():
        is_head = (module := model.get_submodule(name)) is head
        if (on_cpu or is_head) and (stand_in := _from_module(module, name, is_head, make)):
            model.set_submodule(name, stand_in)
    model = model.float() if on_cpu else model.to(kernels.device)
    return model.eval().requires_grad_(False)


def _check_report(model: Any, report: dict[str, Any], quantized: bool) -> None:
    for name in sorted(report["missing_keys"]):
        raise SetupError(f"the checkpoint has no tensor {name}")
    for name, found, implied in sorted(report["mismatched_keys"]):
        raise SetupError(
            f"{name} has the shape {tuple(found)}, but the config implies {tuple(implied)}"
        )
    plain = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    for name in sorted(report["unexpected_keys"]) if quantized else ():
        if name.rpartition(".")[0] in plain:
            raise refusal(model.config, f"{name} belongs to a packed module that it cannot replace")


def _is_packed(module: Any, weights: WeightLoader, name: str) -> bool:
    if type(module) is nn.Linear:
        return weights.is_packed(name)
    return _is_plain_experts(module) and weights.is_packed(f"{name}.0.down_proj")


def _from_checkpoint(
    module: Any, weights: WeightLoader, name: str, make: LinearFactory
) -> nn.Module:
    """Returns a stand-in for a module that the checkpoint has packed."""
    if type(module) is nn.Linear:
        return make(weights.projection({name: (module.out_features, module.in_features)}))
    count = len(module.down_proj)
    hidden, inner = _stacks(module)[1].shape[1:]
    up = dict.fromkeys(("gate_proj", "up_proj"), (inner, hidden))
    down = {"down_proj": (hidden, inner)}
    readers = (weights.at(f"{name}.{index}") for index in range(count))
    return _experts(
        module, [(make(each.projection(up)), make(each.projection(down))) for each in readers]
    )


def _from_module(module: Any, name: str, is_head: bool, make: LinearFactory) -> nn.Module | None:
    """Returns a stand-in with the weights of a module that transformers has loaded."""
    if _is_plain_experts(module):
        halves = zip(*(stack.detach() for stack in _stacks(module)), strict=True)
        return _experts(
            module, [(make(Projection(up)), make(Projection(down))) for up, down in halves]
        )
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = module.weight.detach()
    bias = None if module.bias is None else module.bias.detach()
    projection = Projection(weight.T if isinstance(module, Conv1D) else weight, bias)
    if is_head or name.rpartition(".")[2] in ROUTERS:
        projection = replace(projection, least_bits=8 if is_head else 32)
    return make(projection)


def _is_llama4_experts(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _is_plain_experts(module: Any) -> bool:
    """Whether a module follows transformers' interface for experts, with a gate and no more."""
    extras = ("has_bias", "has_post_expert_norm")
    plain = hasattr(module, "_apply_gate") and getattr(module, "has_gate", False)
    plain = (
        plain
        and module.is_concatenated
        and not any(getattr(module, name, False) for name in extras)
    )
    return bool(plain) or _is_llama4_experts(module)


def _stacks(module: Any) -> list[Tensor]:
    """Returns the experts' two stacks of weights, each as [expert, output, input]."""
    transposed = _is_llama4_experts(module) or module.is_transposed
    return [stack.mT if transposed else stack for stack in (module.gate_up_proj, module.down_proj)]


def _experts(module: Any, experts: list[tuple[KernelLinear, KernelLinear]]) -> KernelExperts:
    def swiglu(y: Tensor) -> Tensor:
        gate, value = y.chunk(2, dim=-1)
        return torch.mul(module.act_fn(gate), value)

    del module.gate_up_proj, module.down_proj  # The gate keeps the module alive.
    return KernelExperts(experts, getattr(module, "_apply_gate", swiglu))
