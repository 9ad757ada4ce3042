"""What `triptych serve` does with each flag of `vllm serve` that is not one of its own options.

The tables write a flag as `name` if it is a switch, `name=` if it takes a value, `name?` if that
value is optional, and `name+` if it takes several. After `=` or `+` come the values that ask for
nothing, as in `nnodes=1`. A switch asks for nothing when it is off, or, if the table writes it as
`no-name`, when it is on. tests/vllm checks the tables against vLLM's own parser.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from triptych.runners.loading.hub import TOKEN
from triptych.services.cli import vllm_values as values


class Arity(Enum):
    SWITCH = ""
    VALUE = "="
    OPTIONAL_VALUE = "?"
    LIST = "+"


@dataclass(frozen=True)
class VllmFlag:
    """The first of the last four fields that applies says what the flag does. With none, it has no
    effect."""

    name: str
    arity: Arity
    no_op_values: tuple[object, ...]
    to_keys: Callable[[Any], values.Keys] | None = None
    variable: str = ""  # The environment variable that takes its value.
    is_engine_arg: bool = False  # Whether the vllm engine is given it.
    advice: str = ""  # Why it is refused, unless it asks for nothing, and what to use.


AS_KEYS: dict[str, Callable[[Any], values.Keys]] = {
    "allowed-local-media-path=": values.media_folder,
    "allowed-media-domains+": lambda hosts: {
        "allow_media_hosts": tuple(hosts),
        "allow_public_media": False,
    },
    "default-chat-template-kwargs=": values.section("chat_template_kwargs"),
    "disable-log-requests": lambda is_on: {"log_requests": not is_on},
    "enable-log-requests": lambda is_on: {"log_requests": is_on},
    "enable-prefix-caching": lambda is_on: {"prefix_cache": is_on},
    "generation-config=": values.generation_config,
    "gpu-memory-utilization=": values.number("gpu_memory_utilization"),
    "kv-cache-memory-bytes=": values.number("kv_cache_mb", scale=2**-20),
    "kv-offloading-size=": values.number("kv_host_mb", scale=1024),
    "language-model-only": values.no_files,
    "limit-mm-per-prompt=": values.file_limits,
    "lora-modules+": values.adapters,
    "max-num-batched-tokens=": values.number("prefill_tokens"),
    "max-num-queued-reqs=": values.number("limits.requests"),
    "media-io-kwargs=": values.video_options,
    "mm-processor-kwargs=": values.processor_options,
    "override-generation-config=": values.section("sampling"),
    "shutdown-timeout=": values.number("drain_seconds"),
    "ssl-certfile=": lambda path: {"tls.cert": path},
    "ssl-keyfile=": lambda path: {"tls.key": path},
}

AS_VARIABLES = {"hf-token?": TOKEN, "download-dir=": "HF_HUB_CACHE"}

# These change only how fast vLLM's engine is, or how it lays out memory. Ours has no use for them.
ENGINE_TUNING = """
    all2all-backend= async-scheduling attention-backend= attention-config= block-size=
    compilation-config= cp-kv-cache-interleave-size= cudagraph-capture-sizes+
    dbo-decode-token-threshold= dbo-prefill-token-threshold= dcp-comm-backend=
    dcp-kv-cache-interleave-size= dcp-q-replicate decode-context-parallel-size=
    disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce
    disable-hybrid-kv-cache-manager distributed-timeout-seconds= cpu-distributed-timeout-seconds=
    enable-batch-sharded-sampling enable-chunked-prefill enable-cumem-allocator enable-dbo
    enable-ep-weight-filter enable-eplb enable-expert-parallel enable-flashinfer-autotune
    enable-hc-sp enable-lora enable-mamba-shared-prefix-checkpoint enable-mixed-moe-lora-format
    enable-moe-shared-loras enable-shm-tensor-arena enforce-eager eplb-config=
    expert-placement-strategy= fully-sharded-loras gdn-prefill-backend= ir-op-priority=
    kda-decode-backend= kda-prefill-backend= kernel-config= kv-sharing-fast-prefill linear-backend=
    long-prefill-token-threshold= long-prefill-token-threshold-adaptive mamba-backend=
    mamba-block-size= mamba-cache-mode= mamba-ssu-algorithm= max-cpu-loras=
    max-cudagraph-capture-size= max-lora-rank= max-loras= max-num-scheduled-tokens=
    max-parallel-loading-workers= model-loader-extra-config= moe-backend= numa-bind
    optimization-level= performance-mode= prefill-schedule-interval=
    prefix-cache-retention-interval= prefix-caching-hash-algo= prefix-match-unit=
    replayssm-buffer-len= safetensors-load-strategy= safetensors-prefetch-block-size=
    safetensors-prefetch-num-threads= scheduler-reserve-full-isl sparse-indexer-topk-backend=
    spec-method= spec-model= spec-tokens= specialize-active-lora speculative-config=
    swa-bounded-replay ubatch-size= use-replayssm watermark=
"""

# These change vLLM's answers or the memory that it needs, so our engine refuses them.
ENGINE_ONLY = """
    additional-config= cpu-offload-gb=0 cpu-offload-params+ disable-sliding-window
    enable-mamba-cache-stochastic-rounding engram-config= hf-overrides={} kv-cache-dtype=auto
    lora-dtype=auto lora-target-modules+ mamba-cache-dtype=auto mamba-cache-philox-rounds=0
    mamba-ssm-cache-dtype=auto|float32 num-gpu-blocks-override= offload-backend=auto
    offload-group-size=0 offload-num-in-group= offload-params+ offload-prefetch-step=
    quantization-config= use-fp64-gumbel
"""
NEEDS_VLLM = "only vLLM's engine has it; drop it, or add --engine vllm"
# These methods only name a checkpoint's own format. Others quantise the weights as they load.
QUANTIZATION = "quantization=awq|awq_marlin|gptq|gptq_marlin|compressed-tensors|moe_wna16|None"
NEEDS_QUANTISED = "drop it and serve a quantised checkpoint, or add --engine vllm"

# Triptych always does what these ask, or they tune a part of vLLM that no engine here runs. The
# last two lines have flags that vLLM has dropped, and model cards have not.
NO_EFFECT = """
    aggregate-engine-logging allow-deprecated-quantization allowed-headers= allowed-methods=
    code-revision= cohere-format= cohere-is-reasoning-model cudagraph-metrics
    disable-access-log-for-endpoints= disable-log-stats disable-uvicorn-access-log
    enable-auto-tool-choice enable-flash-late-interaction enable-log-deltas
    enable-logging-iteration-details enable-mfu-metrics enable-offline-docs
    enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking
    enable-ssl-refresh enable-tower-connector-lora fail-on-environ-validation
    interleave-mm-strings jit-monitor-mode= jit-monitor-verbose kv-cache-metrics
    kv-cache-metrics-sample= log-error-stack log-level= max-log-len= mm-device-do-normalize
    mm-encoder-attn-backend= mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb=
    mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device=
    mm-shm-cache-max-object-size-mb= mm-tensor-ipc= pt-load-map-location= reasoning-parser=
    renderer-num-workers= show-hidden-metrics-for-version= skip-mm-profiling
    sse-keep-alive-interval= stream-interval= tool-call-parser= trust-remote-code
    use-tqdm-on-load uvicorn-log-level=
    disable-frontend-multiprocessing disable-mm-preprocessor-cache enable-reasoning
    guided-decoding-backend= max-seq-len-to-capture= num-scheduler-steps= swap-space=
"""

REFUSED = {
    "set CUDA_VISIBLE_DEVICES": "device-ids=",
    "set the gateway pool's `replicas` in --config": "api-server-count=1",
    "use --tensor-parallel-size": "pipeline-parallel-size=1 prefill-context-parallel-size=1",
    "Ray joins the nodes; use --ray-address, or `triptych deploy`": """
        data-parallel-address= data-parallel-backend=mp|ray data-parallel-external-lb
        data-parallel-hybrid-lb data-parallel-multi-port-external-lb data-parallel-rank=
        data-parallel-rpc-port= data-parallel-size-local= data-parallel-start-rank=
        data-parallel-supervisor-port=
        disable-nccl-for-dp-synchronization distributed-executor-backend=mp|ray|uni
        dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s=
        dp-supervisor-probe-timeout-s= dp-sync-interval= elastic-ep-max-dp-size= enable-elastic-ep
        enable-fault-tolerance fault-tolerance-config= headless master-addr= master-port= nnodes=1
        node-rank=0
    """,
    "use --topology to part the stages, and --ec or --kv-folder to share their caches": """
        ec-manager-config= ec-transfer-config= enable-scale-out kv-events-config=
        kv-offloading-backend=native kv-transfer-config= mm-encoder-only tokens-only
    """,
    "put it in --engine-args, with --engine vllm": """
        kv-cache-dtype-skip-layers+ numa-bind-cpus+ numa-bind-nodes+ worker-cls=auto
    """,
    "a model is read from one repository or folder, in transformers' format; serve a copy that "
    "has the files you want": """
        config-format=auto|hf|mistral hf-config-path= ignore-patterns+ model-class-overrides=
        load-format=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer|mistral
        rope-scaling= rope-theta= skip-tokenizer-init tokenizer= tokenizer-revision=
        tokenizer-mode=auto|hf|slow|mistral
    """,
    "the checkpoint decides a model's tasks and pooling; `triptych doctor MODEL` shows them": """
        convert=auto|none|embed max-lora-cls-labels= pooler-config= runner=auto|generate|pooling
        task=auto|generate|embed|embedding|score|transcription
    """,
    "the chat template decides this; pass another with --chat-template": """
        anthropic-disabled-thinking-effort=auto chat-template-content-format=auto|openai
        exclude-tools-when-tool-choice-none reasoning-config= response-role=assistant
        trust-request-chat-template
    """,
    "no plug-in is loaded; common tool and reasoning formats and n-gram bans are built in": """
        io-processor-plugin= middleware= reasoning-parser-plugin= scheduler-cls=
        tool-parser-plugin= worker-extension-cls=
        logits-processors+vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor|mineru_vl_utils:MinerULogitsProcessor
    """,
    "send `seed` in each request": "seed=0",
    "send `stream_options.include_usage` in each request": "enable-force-include-usage",
    "send `return_token_ids` in each request": "return-tokens-as-token-ids",
    "send `strict` with each tool": "tool-strict-level=auto",
    "send `structured_outputs` in each request": "structured-outputs-config=",
    "send the handles that /encode returns": "enable-mm-embeds",
    "name an adapter of --lora-modules in each request": "default-mm-loras=",
    "logprobs are the model's own, and up to 20": "logprobs-mode=raw_logprobs max-logprobs=20",
    "use --max-num-seqs": "max-num-active-seqs=",
    "use --max-num-queued-reqs": "max-num-queued-tokens= scheduling-policy=fcfs|priority",
    "use --grpc-port; gRPC is always served, with Triptych's own API": "grpc",
    "use --host and --port": "uds=",
    "take fewer frames, with --media-io-kwargs": "video-pruning-method= video-pruning-rate=0",
    "encoders compute in --dtype": """
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-margin=
        mm-encoder-fp8-scale-save-path=
    """,
    "requests may always set media options; bound them with `limits` in --config": """
        no-trust-request-mm-kwargs
    """,
    "put a reverse proxy in front for this": """
        allow-credentials allowed-origins=[] disable-fastapi-docs no-enable-tokenizer-info-endpoint
        h11-max-header-count= h11-max-incomplete-event-size= root-path= ssl-ca-certs=
        ssl-cert-reqs=0 ssl-ciphers=
    """,
    "set `otlp_endpoint` in --config, to a collector's HTTP port": """
        collect-detailed-traces+ otlp-traces-endpoint=
    """,
    "use /metrics, the `server-timing` header and the request log, which holds no text": """
        custom-histogram-buckets= enable-layerwise-nvtx-tracing enable-log-outputs
        enable-per-request-metrics log-config-file= logging-config=
        per-request-spec-decode-metrics=none profiler-config= ray-workers-use-nsight
    """,
    "Triptych has no such feature; drop it": """
        aux-output-config= diffusion-config= enable-nccl-comm-suspend enable-prompt-embeds
        enable-return-routed-experts enable-sleep-mode enable-trace-replay fingerprint-mode=none
        fingerprint-value= return-sampling-mask sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names+ tool-server= watermark-config= weight-transfer-config=
    """,
}

ALIASES = {
    "--device-memory-utilization": "gpu-memory-utilization",
    "-O": "optimization-level",
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
}


def _flags(table: str, **effect: Any) -> Iterator[VllmFlag]:
    for name, mark, no_ops in re.findall(r"([a-z0-9-]+)([=?+]?)(\S*)", table):
        arity = Arity(mark)
        if arity is Arity.SWITCH:
            yield VllmFlag(name.removeprefix("no-"), arity, (name.startswith("no-"),), **effect)
        else:
            yield VllmFlag(name, arity, tuple(no_ops.split("|")), **effect)


def all_flags() -> Iterator[VllmFlag]:
    for table, to_keys in AS_KEYS.items():
        yield from _flags(table, to_keys=to_keys)
    for table, variable in AS_VARIABLES.items():
        yield from _flags(table, variable=variable)
    yield from _flags(ENGINE_TUNING, is_engine_arg=True)
    yield from _flags(ENGINE_ONLY, is_engine_arg=True, advice=NEEDS_VLLM)
    yield from _flags(QUANTIZATION, is_engine_arg=True, advice=NEEDS_QUANTISED)
    yield from _flags(NO_EFFECT)
    for advice, table in REFUSED.items():
        yield from _flags(table, advice=advice)


FLAGS = {flag.name: flag for flag in all_flags()}
