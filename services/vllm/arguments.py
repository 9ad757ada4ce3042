"""Turns a pool's settings into vLLM's EngineArgs."""

import secrets
from collections.abc import Mapping
from typing import Any

from triptych.runners.execution.decoder_sizes import UNLIMITED_POSITIONS
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import FLOAT32_STATE
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Pool

ADAPTERS_IN_A_STEP = 4
MAX_LORA_RANK = 64  # vLLM reserves memory for this rank in each of those adapters.

_OURS = "Triptych sets it"
_NO_TOWER = "vLLM runs no tower here; use the `media` and `limits` keys"
# The arguments that `engine_args` may not have, and what to do instead.
RESERVED = {
    "model": "use the `model` key",
    "revision": "write the model as NAME@REVISION",
    "tokenizer": "gateways use the checkpoint's tokenizer",
    "served_model_name": "use the `served_model_name` key",
    "dtype": "use the `precision` key",
    "tensor_parallel_size": "use the pool's `tensor_parallel` key",
    "pipeline_parallel_size": "use the pool's `tensor_parallel` key",
    "data_parallel_size": "use the pool's `replicas` key",
    "worker_extension_cls": _OURS,
    "reasoning_parser": "gateways parse reasoning and tool calls",
    **dict.fromkeys(("limit_mm_per_prompt", "language_model_only"), _NO_TOWER),
    **dict.fromkeys(("mm_processor_kwargs", "video_pruning_rate", "mm_encoder_only"), _NO_TOWER),
    **dict.fromkeys(("ec_transfer_config", "enable_mm_embeds", "runner", "convert"), _OURS),
    **dict.fromkeys(("scheduling_policy", "scheduler_cls", "distributed_executor_backend"), _OURS),
    **dict.fromkeys(("structured_outputs_config", "generation_config", "max_logprobs"), _OURS),
}


def check_engine_args(engine_args: Mapping[str, Any]) -> None:
    """Raises SetupError. vLLM itself refuses the names that it does not know, as it starts."""
    for name in engine_args:
        if name in RESERVED:
            raise SetupError(f"engine_args cannot set {name}: {RESERVED[name]}")


def engine_arguments(
    settings: Settings, pool: Pool, family: DecoderFamily, memory: Mapping[str, float]
) -> dict[str, Any]:
    check_engine_args(settings.engine_args)
    if not settings.prefix_cache and settings.engine_args.get("enable_prefix_caching"):
        raise SetupError("engine_args cannot set enable_prefix_caching with `prefix_cache: false`")
    arguments: dict[str, Any] = {
        "model": str(family.checkpoint.folder),
        "runner": "generate",
        "generation_config": "vllm",  # Gateways have applied the checkpoint's defaults.
        "seed": secrets.randbits(31),  # With vLLM's default, all replicas would draw alike.
        "use_tqdm_on_load": False,
        "dtype": "float32" if settings.precision in FLOAT32_STATE else str(settings.precision),
        "tensor_parallel_size": pool.tensor_parallel,
        "distributed_executor_backend": "mp" if pool.tensor_parallel > 1 else "uni",
        "max_model_len": settings.context_length or _default_context(family),
        **memory,
    }
    if settings.max_sequences:
        arguments["max_num_seqs"] = settings.max_sequences
    if settings.prefill_tokens:
        arguments["max_num_batched_tokens"] = settings.prefill_tokens
    if not settings.prefix_cache:
        arguments["enable_prefix_caching"] = False
    if family.encoder_spec:
        arguments["limit_mm_per_prompt"] = dict.fromkeys(("image", "video", "audio"), 0)
        arguments["enable_mm_embeds"] = True
        arguments["model_impl"] = "vllm"  # Only its own classes are known to take our embeddings.
        if settings.engine_args.get("model_impl", "vllm") != "vllm":
            raise SetupError("engine_args cannot set model_impl for a model that takes media")
        arguments["mm_processor_cache_gb"] = 0
    if settings.engine_args.get("enable_lora"):
        arguments["max_loras"] = min(ADAPTERS_IN_A_STEP, settings.max_adapters)
        arguments["max_lora_rank"] = MAX_LORA_RANK
    return arguments | settings.engine_args


def _default_context(family: DecoderFamily) -> int | None:
    """-1 is the most that the KV cache holds. vLLM refuses it for a model with no limit of its own,
    such as BLOOM, and takes None to mean 2,048 tokens."""
    return None if family.decoder.max_positions == UNLIMITED_POSITIONS else -1
