"""Opens the runners that a pool asks for. Imports are by device, so a CPU needs no Triton."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.runners.backends.cpu.library import chosen_variant
from triptych.runners.backends.neuron.support import TAKES_PIXELS, check_support
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import INTEGERS
from triptych.runners.interface.runner import Runner, RunnerConfig
from triptych.runners.loading.shard import Shard
from triptych.runners.models.vllm_tier.choice import check_cpu_build
from triptych.services.config.settings import Settings
from triptych.services.config.topology import LM_ROLES, Device, Engine, Pool, Role
from triptych.services.runtime.machine import available_memory, usable_cores

if TYPE_CHECKING:
    from triptych.runners.backends.interface import Kernels
    from triptych.runners.execution.encoder_runner import EncoderRunner
    from triptych.runners.execution.parallel.group import TensorParallelGroup

# KV's share of available memory. A host may also run a second LM replica, an encoder and a store.
KV_MEMORY_FRACTION = 0.3
# The defaults of max_sequences. On Neuron each sequence has KV of the full length, used or not.
SEQUENCES = 256
NEURON_SEQUENCES = 8
# Adapters' share of what is free once KV is allocated. A GPU's replica has that to itself.
ADAPTER_MEMORY_FRACTION = 0.1
GPU_ADAPTER_MEMORY_FRACTION = 0.5
# Likewise for embeddings. Beyond the rows of 64 pictures of 1080p, the store is the better cache.
EMBEDDING_MEMORY_FRACTION = 0.1
GPU_EMBEDDING_MEMORY_FRACTION = 0.3
MIN_EMBEDDING_ROWS = 8192
MAX_EMBEDDING_ROWS = 64 * 2048
ENCODER_SHARE = 0.15  # The share of a GPU's memory left to an encoder in an LM's replica.
VLLM_GPU_FRACTION = 0.9  # Of its share. The rest is for embeddings, which vLLM does not count.
# Model types whose activations outgrow float16's range: Gemma 2 and 3, and GLM-4.
OVERFLOW_IN_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm", "glm4", "glm4v", "glm4v_text"}


def check_precision(family: ModelFamily, precision: str) -> None:
    """Raises SetupError if the model, or the decoder within it, overflows in this precision."""
    decoder = family.config.get("text_config") or {}
    for kind in (family.model_type, decoder.get("model_type")):
        if precision == "float16" and kind in OVERFLOW_IN_FLOAT16:
            raise SetupError(f"{kind} overflows in float16; use bfloat16 or float32")


def check_pool(family: ModelFamily, pool: Pool, precision: str) -> None:
    """Checks all that can be checked of a pool without its device. Raises SetupError."""
    check_precision(family, precision)
    if pool.engine is Engine.VLLM:
        if pool.device is Device.CPU and isinstance(family, DecoderFamily):
            check_cpu_build(family, precision)
        return  # The other limits are those of our own LM. vLLM checks its own as it starts.
    lm = pool.role in LM_ROLES
    encoder = pool.role is Role.ENCODER or pool.with_encoder
    if lm and not isinstance(family, DecoderFamily):
        raise SetupError(f"this model has no decoder, so it has no {pool.role} role")
    if family.tier != "native" and (pool.device is Device.NEURON or pool.tensor_parallel > 1):
        raise SetupError(
            "the transformers tier runs neither on Neuron nor under tensor parallelism"
        )
    if pool.device is Device.NEURON:
        if isinstance(family, DecoderFamily) and family.decoder.pooling_head:
            cause = "it embeds or reranks, and NxD Inference only generates"
            raise SetupError(f"Neuron cannot serve this {family.model_type}: {cause}")
        check_support(family, precision, lm, encoder)
    elif lm and isinstance(family, DecoderFamily):
        Shard(0, pool.tensor_parallel).heads(family.decoder.heads, family.decoder.kv_heads)
    if pool.device is Device.GPU and precision in INTEGERS:
        raise SetupError(f"a GPU cannot compute in {precision}; serve a GPTQ or FP8 checkpoint")


def kernel_name(pool: Pool) -> str:
    if pool.engine is Engine.VLLM:
        return "vllm"
    return {Device.GPU: "triton", Device.NEURON: "neuron"}.get(pool.device) or chosen_variant()


def threads(settings: Settings, pool: Pool) -> int:
    return settings.threads or max(1, usable_cores() // pool.tensor_parallel)


def _gpu_share(pool: Pool) -> float:
    share = min(1, pool.resources.get("GPU", 1))
    return share * (1 - ENCODER_SHARE) if pool.with_encoder else share


def open_kernels(settings: Settings, pool: Pool, gpu_index: int = 0) -> Kernels:
    if pool.device is Device.CPU:
        from triptych.runners.backends.cpu.selection import open_cpu_kernels

        return open_cpu_kernels(threads(settings, pool), settings.precision)
    from triptych.runners.backends.cuda import device

    gpu = device.open_gpu(gpu_index, (settings.gpu_memory_utilization or 1) * _gpu_share(pool))
    try:
        from triptych.runners.backends.cuda.self_check import checked_kernels
    except ImportError as error:
        raise SetupError(f"a gpu pool needs Triton: {error}") from None
    return checked_kernels(gpu, settings.precision)


def open_encoder(family: ModelFamily, settings: Settings, pool: Pool) -> EncoderRunner:
    if pool.device is Device.NEURON:
        from triptych.runners.execution.neuron import encoder_runner as neuron

        if family.model_type == TAKES_PIXELS:
            return neuron.RefusingEncoderRunner(family, settings.precision)
        return neuron.NeuronEncoderRunner(family, settings.precision)
    if pool.device is Device.GPU:
        kernels = open_kernels(settings, pool)
        from triptych.runners.execution.cuda.encoder_runner import GpuEncoderRunner

        return GpuEncoderRunner(family, kernels)  # type: ignore[arg-type]
    from triptych.runners.backends.cpu.selection import open_tower_kernels
    from triptych.runners.execution.encoder_runner import EncoderRunner

    return EncoderRunner(family, open_tower_kernels(threads(settings, pool), settings.precision))


def _runner_config(settings: Settings, pool: Pool) -> RunnerConfig:
    return RunnerConfig(
        settings.max_sequences or (NEURON_SEQUENCES if pool.device is Device.NEURON else SEQUENCES),
        settings.prefill_tokens,
        settings.context_length,
        int(settings.kv_cache_mb * 2**20) if settings.kv_cache_mb else None,
        lambda: int(available_memory() * KV_MEMORY_FRACTION / pool.tensor_parallel),
        speculate=settings.speculate == "auto",
    )


def open_lm(
    family: DecoderFamily,
    settings: Settings,
    pool: Pool,
    join: Callable[[Kernels], TensorParallelGroup],
) -> Runner:
    """Opens the LM's runner. `join` starts the other ranks, if there are to be any."""
    config = _runner_config(settings, pool)
    if pool.device is Device.NEURON:
        from triptych.runners.execution.neuron.lm_runner import NeuronRunner

        return NeuronRunner(family, settings.precision, config, pool.tensor_parallel)
    kernels = open_kernels(settings, pool)
    group = join(kernels) if pool.ranks > 1 else None
    if pool.device is Device.GPU:
        from triptych.runners.execution.cuda.lm_runner import GpuRunner

        return GpuRunner(family, kernels, config, group)  # type: ignore[arg-type]
    from triptych.runners.execution.lm_runner import LmRunner

    return LmRunner(family, kernels, config, group)


def host_kv_bytes(settings: Settings, pool: Pool) -> int:
    """The host tier's size. A GPU's replica gets its GPUs' part of what the host gives to KV."""
    if settings.kv_host_mb is not None:
        return int(settings.kv_host_mb * 2**20)
    if pool.device is not Device.GPU:
        return 0
    # Ray hides the other replicas' GPUs from CUDA, but not their device files.
    host_gpus = len(list(Path("/dev").glob("nvidia[0-9]*")))
    gpus = pool.tensor_parallel * _gpu_share(pool)
    return int(available_memory() * KV_MEMORY_FRACTION * min(1, gpus / max(1, host_gpus)))


def vllm_memory(settings: Settings, pool: Pool) -> dict[str, float]:
    """The arguments that tell vLLM how much memory it may take."""
    if settings.kv_cache_mb:
        kv_bytes = {"kv_cache_memory_bytes": int(settings.kv_cache_mb * 2**20)}
    elif pool.device is Device.CPU:
        kv_bytes = {"kv_cache_memory_bytes": _runner_config(settings, pool).host_bytes()}
    else:
        kv_bytes = {}
    fraction = settings.gpu_memory_utilization or VLLM_GPU_FRACTION
    return {"gpu_memory_utilization": fraction * _gpu_share(pool), **kv_bytes}


def _spare_bytes(pool: Pool, runner: Any, host_fraction: float, gpu_fraction: float) -> float:
    """A fraction of the memory that is still free where a runner computes."""
    if pool.device is Device.GPU and pool.engine is not Engine.VLLM:
        return float(runner.kernels.gpu.free_memory_during(lambda: None) * gpu_fraction)
    return available_memory() * host_fraction / pool.tensor_parallel


def adapter_cache_bytes(settings: Settings, pool: Pool, runner: Any) -> int:
    """The memory that a replica gives to adapters. `runner` is the last that it has opened."""
    if settings.adapter_cache_mb:
        return int(settings.adapter_cache_mb * 2**20)
    return int(_spare_bytes(pool, runner, ADAPTER_MEMORY_FRACTION, GPU_ADAPTER_MEMORY_FRACTION))


def embedding_value_bytes(settings: Settings, pool: Pool) -> int:
    return 2 if pool.device is Device.GPU and settings.precision != "float32" else 4


def encoder_cache_tokens(settings: Settings, pool: Pool, runner: Any, row_bytes: int) -> int:
    """The rows of embeddings that an LM replica keeps, from the memory that KV has left."""
    if settings.encoder_cache_tokens:
        return settings.encoder_cache_tokens
    budget = _spare_bytes(pool, runner, EMBEDDING_MEMORY_FRACTION, GPU_EMBEDDING_MEMORY_FRACTION)
    return int(min(max(budget / row_bytes, MIN_EMBEDDING_ROWS), MAX_EMBEDDING_ROWS))
