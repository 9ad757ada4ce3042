"""Runs NxD Inference's own source on the CPU, with stand-ins for the packages beneath it.

Its configs, weight conversion, padding, buckets, layers, KV cache and sampler are then the real
ones. Only the parallel layers, a few kernels, the compiler and the runtime are ours, for one rank.

As a script it answers the pickled cases in a file, and needs transformers 4.57 and the source on
its path. That is why it has a process of its own.
"""

import enum
import importlib.machinery
import os
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import transformers.modeling_utils  # noqa: F401  It must look for torchvision before that is faked.
from torch import nn

from support.cluster import local_cluster, tokens_of

ABSENT = ("neuronx_distributed", "neuronxcc", "nki", "nkilib", "torch_neuronx", "torch_xla")
ABSENT += ("torchvision",)
GROUP = SimpleNamespace(size=lambda: 1)


class Linear(nn.Linear):
    def __init__(self, inputs, outputs, bias=True, dtype=torch.float32, **_):
        super().__init__(inputs, outputs, bias, dtype=dtype)

    def forward(self, x):
        return super().forward(x.to(self.weight.dtype))  # Unlike the CPU, XLA takes mixed types.


class Embedding(nn.Embedding):
    def __init__(self, rows, width, padding=None, dtype=torch.float32, **_):
        super().__init__(rows, width, padding, dtype=dtype)


class Rank(nn.Module):
    def __init__(self, world_size):
        super().__init__()

    def get_rank(self):
        return torch.zeros(1, dtype=torch.int32)


class ModelBuilder:
    """Keeps each submodel with its example inputs, and stands for the compiled model too."""

    def __init__(self, checkpoint_loader, compiler_workdir, **_):
        self._read_weights, self.compiler_workdir = checkpoint_loader, compiler_workdir
        self._submodels = []

    def add(self, model_instance, example_inputs, **_):
        self._submodels.append((model_instance, example_inputs))

    def trace(self, **_):
        return self

    def shard_checkpoint(self):
        """All submodels share the first one's weights and KV, as they do on the device."""
        shared = None
        for instance, _ in self._submodels:
            instance.load_module()
            module, _ = instance.get(0)
            if shared is None:
                _preshard(module, weights := self._read_weights(), "")
                missing = module.load_state_dict(weights, strict=False).missing_keys
                assert not [name for name in missing if "kv_mgr" not in name], missing
                shared = module.state_dict()
            module.load_state_dict(shared, assign=True)
        return self

    @torch.no_grad()
    def run(self, inputs):
        """Picks a bucket by the inputs' shapes alone, as the runtime does."""
        for instance, buckets in self._submodels:
            for rank, examples in enumerate(buckets):
                if [x.shape for x in examples] != [x.shape for x in inputs]:
                    continue
                assert [x.dtype for x in examples] == [x.dtype for x in inputs]
                assert all(x.is_contiguous() for x in inputs)
                module, state = instance.get(rank)
                outputs = module(*inputs)
                for tensor, index in state.items():
                    tensor.copy_(outputs[index])
                return [x for index, x in enumerate(outputs) if index not in state.values()]
        raise ValueError(f"nothing was compiled for {[x.shape for x in inputs]}")


def _preshard(module, weights, prefix):
    if hasattr(module, "preshard_hook"):
        module.preshard_hook(weights, f"{prefix}weight")
        return
    for name, child in module.named_children():
        _preshard(child, weights, f"{prefix}{name}.")


class LoadedModel:
    nxd_model = property(lambda self: self)

    def initialize(self, builder, start_rank):
        self.forward = builder.run

    def forward_ranked(self, inputs):
        return [self.forward(inputs[0])]

    def __call__(self, *inputs):
        outputs = self.forward(inputs)
        return outputs if len(outputs) > 1 else outputs[0]


def _same(x, *_, **__):
    return x


def _rms_norm(x, gain, epsilon, dim):
    return nn.functional.rms_norm(x, gain.shape, gain.to(x.dtype), epsilon)


# What the absent packages hold, by its last name. Anything else is an Unused.
STAND_INS = {
    "__version__": "2",
    "get_platform_target": lambda: "trn2",
    "hardware": enum.Enum("hardware", {"TRN1": "trn1", "TRN2": "trn2", "TRN3": "trn3"}),
    "cpu_mode": lambda: False,
    "ModelBuilder": ModelBuilder,
    "BaseModelInstance": object,
    "ColumnParallelLinear": Linear,
    "RowParallelLinear": Linear,
    "ParallelEmbedding": Embedding,
    "SPMDRank": Rank,
    "model_parallel_is_initialized": lambda: True,
    "get_tensor_model_parallel_group": lambda **_: GROUP,
    "get_tensor_model_parallel_size": lambda: 1,
    "get_number_of_extra_heads": lambda heads, degree: 0,
    "divide": lambda whole, parts: whole // parts,
    "_gather_along_dim": _same,
    "_reduce_scatter_along_dim": _same,
    "gather_from_sequence_parallel_region": _same,
    "RmsNorm": SimpleNamespace(apply=_rms_norm),
    "topk": lambda tensor, k, dim, **_: tensor.topk(k, dim),
    "cumsum": lambda x, out=None, *, axis: torch.cumsum(x, axis, out=out),
    "xla_hlo_call": lambda function: getattr(torch, function.__name__, function),  # rand_like
}


def _member(name):
    if name in STAND_INS:
        return STAND_INS[name]
    if name.startswith("__"):
        raise AttributeError(name)
    return Unused(name, (), {"__init__": lambda *_, **__: None, "__call__": lambda _, x: x})


class Unused(type):
    """A class that is only good for importing, deriving from and decorating with."""

    def __getattr__(cls, name):
        return _member(name)

    def __getitem__(cls, key):
        return cls


class AbsentModule(ModuleType):
    def __getattr__(self, name):
        return _member(name)

    def __setattr__(self, name, value):
        if name not in STAND_INS:  # A submodule may have the name of a function.
            super().__setattr__(name, value)


class AbsentFinder:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


def install():
    os.environ["NEURON_LOGICAL_NC_CONFIG"] = "1"  # Attention then needs no kernel of the device's.
    sys.meta_path.insert(0, AbsentFinder())
    importlib.import_module("torch_neuronx").trace = torch.jit.trace
    save, load, to = torch.jit.save, torch.jit.load, torch.Tensor.to
    torch.jit.save = lambda x, path: Path(path).touch() if isinstance(path, str) else save(x, path)
    torch.jit.load = lambda path: (
        Path(path).stat() and LoadedModel() if isinstance(path, str) else load(path)
    )
    torch.Tensor.to = lambda x, *where, **how: x if where == ("xla",) else to(x, *where, **how)
    from neuronx_distributed_inference.models.model_wrapper import ModelWrapper

    ModelWrapper.is_neuron = lambda _: True


def answer(folder, pools, settings, requests):
    try:
        with local_cluster(folder, pools=pools, **settings) as cluster:
            return list(map(tokens_of, cluster.together(requests)))
    except Exception:
        return traceback.format_exc()


if __name__ == "__main__":
    install()
    file = Path(sys.argv[1])
    cases = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps({name: answer(*case) for name, case in cases.items()}))
