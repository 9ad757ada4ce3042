"""The keys of a cluster and of its models, each with its declaration. topology.py has a pool's.

docs/reference/config.md explains each.
"""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from triptych.runners.interface.precision import Precision
from triptych.services.config.declaration import Amount, Count, Key, Lax, Scope, Seconds, Section
from triptych.services.config.topology import (
    LM_ROLES,
    MAX_REPLICAS,
    Engine,
    EngineArgs,
    EnginePython,
    Role,
)

LOOPBACK = "127.0.0.1"
GRPC_PORT = 50051
HTTP_PORT = 8000
KEY_TENANT_PREFIX = "key-"  # Starts the name of the tenant that a key of TRIPTYCH_API_KEY has.

Port = Annotated[int, Field(ge=0, le=65535)]

GATEWAY = (Role.GATEWAY,)
WORKERS = (Role.ENCODER, *LM_ROLES)

# The declarations that several keys have, named for their scope and their readers. Gateways serve
# all models, so they must reload each key that models can differ in.
CLUSTER_ALL = Key(Scope.CLUSTER, read_by=tuple(Role))
CLUSTER_GATEWAY = Key(Scope.CLUSTER, read_by=GATEWAY)
INHERITED_GATEWAY = Key(Scope.INHERITED, read_by=GATEWAY, reloads=True)
INHERITED_WORKERS = Key(Scope.INHERITED, read_by=WORKERS)
INHERITED_LM = Key(Scope.INHERITED, read_by=LM_ROLES)
INHERITED_GATEWAY_AND_WORKERS = Key(Scope.INHERITED, read_by=GATEWAY + WORKERS, reloads=True)
MODEL_GATEWAY = Key(Scope.MODEL, read_by=GATEWAY, reloads=True)
MODEL_GATEWAY_AND_WORKERS = Key(Scope.MODEL, read_by=GATEWAY + WORKERS, reloads=True)


def _off_in_yaml(value: object) -> object:
    """YAML 1.1, which Helm follows too, reads a bare `off` as false."""
    return "off" if value is False else value


def _names(value: object) -> object:
    is_list = isinstance(value, list) and value and all(isinstance(n, str) and n for n in value)
    if not isinstance(value, str) and not is_list:
        raise ValueError("should be a name, or a list of names")
    return value


def _scalar(value: object) -> object:
    if not isinstance(value, str | int | float):
        raise ValueError("should be a string, a number or a boolean")
    return value


# The JSON schemas go into the Helm chart's, and say what these validators accept.
Names = Annotated[
    str | list[str],
    PlainValidator(_names),
    WithJsonSchema(
        {"type": ["string", "array"], "minItems": 1, "items": {"type": "string", "minLength": 1}}
    ),
]
Scalar = Annotated[
    object, PlainValidator(_scalar), WithJsonSchema({"type": ["string", "number", "boolean"]})
]
TemplateVariables = dict[str, Scalar]
AutoOrOff = Annotated[
    Literal["auto", "off"],
    BeforeValidator(_off_in_yaml),
    WithJsonSchema({"enum": ["auto", "off", False]}),
]


class Limits(Section):
    """The most that one gateway accepts. docs/reference/reliability.md explains each.

    A gateway applies the cluster's limits before it knows a request's model.
    """

    requests: Annotated[Count, INHERITED_GATEWAY] = 512
    buffered_mb: Annotated[Amount, INHERITED_GATEWAY] = 1024
    request_mb: Annotated[float, Field(gt=0, lt=2048), CLUSTER_GATEWAY] = 128
    media: Annotated[Count, INHERITED_GATEWAY] = 128
    # These bound one kind of file within `media`. None is no bound of its own.
    images: Annotated[int | None, Field(ge=0), INHERITED_GATEWAY] = None
    videos: Annotated[int | None, Field(ge=0), INHERITED_GATEWAY] = None
    sounds: Annotated[int | None, Field(ge=0), INHERITED_GATEWAY] = None
    pages: Annotated[Count, INHERITED_GATEWAY] = 128
    pixels: Annotated[Count, INHERITED_GATEWAY] = 128_000_000
    # None means 4,194,304 pixels and 256 frames, or the model's default if that is larger.
    processed_pixels: Annotated[Count | None, INHERITED_GATEWAY] = None
    frames: Annotated[Count | None, INHERITED_GATEWAY] = None
    media_seconds: Annotated[Amount, INHERITED_GATEWAY] = 14_400
    adapter_mb: Annotated[float, Field(gt=0, le=500), INHERITED_GATEWAY] = 500
    # None means fitted to the gateway's memory.
    loaded_adapters_mb: Annotated[Amount | None, INHERITED_GATEWAY] = None
    file_mb: Annotated[Amount, CLUSTER_GATEWAY] = 512
    stored_mb: Annotated[Amount, CLUSTER_GATEWAY] = 20_480  # For each tenant.
    batches: Annotated[Count, CLUSTER_GATEWAY] = 100  # A tenant's unfinished ones.
    batch_rows: Annotated[Count, CLUSTER_GATEWAY] = 500_000
    json_depth: Annotated[int, Field(ge=1, le=200), CLUSTER_GATEWAY] = 64
    values: Annotated[Count, CLUSTER_GATEWAY] = 100_000
    request_seconds: Annotated[Amount, CLUSTER_GATEWAY] = 3600
    client_seconds: Annotated[Amount, CLUSTER_GATEWAY] = 60
    fetch_seconds: Annotated[Amount, INHERITED_GATEWAY] = 20
    redirects: Annotated[int, Field(ge=0), INHERITED_GATEWAY] = 3

    @property
    def request_bytes(self) -> int:
        return int(self.request_mb * 2**20)

    @property
    def file_bytes(self) -> int:
        return int(self.file_mb * 2**20)


class MediaDefaults(Section):
    """Media options for requests that give none. None means the model's own default."""

    min_pixels: Count | None = None
    max_pixels: Count | None = None
    longest_edge: Count | None = None
    num_frames: Count | None = None
    fps: Amount | None = None


class SamplingDefaults(Section):
    """Sampling options for requests that give none. None means the checkpoint's default."""

    from_checkpoint: bool = True  # If false, None means the default of OpenAI's API.
    temperature: Annotated[float | None, Field(ge=0, allow_inf_nan=False)] = None
    top_k: Annotated[int | None, Field(ge=-1, lt=2**31)] = None
    top_p: Annotated[float | None, Field(gt=0, le=1)] = None
    min_p: Annotated[float | None, Field(ge=0, le=1)] = None
    presence_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    frequency_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    repetition_penalty: Annotated[float | None, Field(ge=0.01, le=100)] = None


class Slo(Section):
    """The latencies that a share of all requests should keep to. None is no limit."""

    ttft_seconds: Amount | None = None
    token_seconds: Amount | None = None  # The mean over an answer's later tokens.
    attainment: Annotated[float, Field(gt=0, lt=1)] = 0.9

    @property
    def ttft(self) -> float:
        return self.ttft_seconds or math.inf

    @property
    def token(self) -> float:
        return self.token_seconds or math.inf


class Tls(Section):
    """The paths of the gateway's certificate and key, as PEM files on its node."""

    cert: str
    key: str


def _absolute(path: str) -> str:
    """Links are not followed, since Kubernetes renews a mounted secret by changing one."""
    return str(Path(path).absolute())


NodeFile = Annotated[str, Field(pattern=r"^[^\x00]+$"), AfterValidator(_absolute)]


def _local_folder(path: str) -> str:
    if "://" in path:
        raise ValueError("should be a folder, and not a URL")
    return _absolute(str(Path(path).expanduser()))


NodeFolder = Annotated[str, Field(pattern=r"^[^\x00]+$"), AfterValidator(_local_folder)]


def _folder_or_url(place: str) -> str:
    scheme, is_url, rest = place.partition("://")
    if not is_url:
        return _absolute(str(Path(place).expanduser()))
    if scheme not in ("s3", "gs", "az") or not rest or "@" in rest or "?" in rest:
        raise ValueError("should be a folder, or s3://, gs:// or az:// and a bucket, with no key")
    return place


StatePlace = Annotated[str, Field(pattern=r"^[^\x00]+$"), AfterValidator(_folder_or_url)]


class ClusterTls(Section):
    """The files for mutual TLS between services. Every node has them at these paths."""

    ca: NodeFile
    cert: NodeFile
    key: NodeFile


Quota = Annotated[int | None, Field(ge=1, le=10**12)]


class TenantLimits(Section):
    """The most that a tenant may use, over all gateways and models. None is no limit."""

    requests: Quota = None  # At once.
    requests_per_minute: Quota = None
    tokens_per_minute: Quota = None  # Of prompts and answers.


class TenantSettings(Section):
    """A team that shares the cluster. Its keys are in a file on each gateway's node."""

    keys_file: NodeFile
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    models: list[str] | None = None  # By their keys or names. None means all.
    best_priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    limits: TenantLimits = TenantLimits()


class ModelSettings(Section):
    """The keys that each of a cluster's models has for itself."""

    # A hub name, perhaps with @REVISION, or a folder.
    model: Annotated[str, MODEL_GATEWAY_AND_WORKERS]
    served_model_name: Annotated[Names | None, MODEL_GATEWAY] = None
    # Preflight resolves `auto` before any replica starts.
    precision: Annotated[Precision, Lax, INHERITED_GATEWAY_AND_WORKERS] = Precision.AUTO
    model_impl: Annotated[Literal["auto", "transformers"], MODEL_GATEWAY_AND_WORKERS] = "auto"

    # In a ModelConfig, this is the engine that the model's LM pools run.
    engine: Annotated[Engine, Lax, INHERITED_GATEWAY_AND_WORKERS] = Engine.TRIPTYCH
    # The interpreter that has vLLM. None means TRIPTYCH_ENGINE_PYTHON, or else the replica's own.
    engine_python: Annotated[EnginePython | None, INHERITED_LM] = None
    engine_args: Annotated[EngineArgs, INHERITED_LM] = Field(default_factory=dict)

    limits: Limits = Limits()
    slo: Annotated[Slo | None, MODEL_GATEWAY] = None
    media: Annotated[MediaDefaults, MODEL_GATEWAY] = MediaDefaults()
    sampling: Annotated[SamplingDefaults, MODEL_GATEWAY] = SamplingDefaults()
    # A Jinja template, in place of the checkpoint's.
    chat_template: Annotated[str | None, MODEL_GATEWAY] = None
    # The template's variables, for requests that do not set them.
    chat_template_kwargs: Annotated[TemplateVariables, MODEL_GATEWAY] = Field(default_factory=dict)
    parse_special_tokens: Annotated[bool, INHERITED_GATEWAY] = True
    # By name: a folder or a hub name.
    adapters: Annotated[dict[str, str], MODEL_GATEWAY] = Field(default_factory=dict)

    # For these keys, None means fitted to the machine or the model.
    threads: Annotated[Count | None, INHERITED_WORKERS] = None
    kv_cache_mb: Annotated[Amount | None, INHERITED_LM] = None
    # The fraction of each GPU's memory that the replicas on it may fill together.
    gpu_memory_utilization: Annotated[float | None, Field(gt=0, le=1), INHERITED_WORKERS] = None
    context_length: Annotated[int | None, Field(ge=2), Key(Scope.MODEL, read_by=LM_ROLES)] = None
    max_sequences: Annotated[Count | None, INHERITED_LM] = None
    prefill_tokens: Annotated[Count | None, INHERITED_LM] = None  # The most in one step.
    encoder_cache_tokens: Annotated[Count | None, INHERITED_LM] = None
    adapter_cache_mb: Annotated[Amount | None, INHERITED_WORKERS] = None

    prefix_cache: Annotated[
        bool, Key(Scope.INHERITED, read_by=GATEWAY + LM_ROLES, reloads=True)
    ] = True
    # None means fitted to the memory on an accelerator, and 0 on a CPU.
    kv_host_mb: Annotated[float | None, Field(ge=0, allow_inf_nan=False), INHERITED_LM] = None
    kv_folder: Annotated[NodeFolder | None, INHERITED_LM] = None
    kv_folder_mb: Annotated[Amount, INHERITED_LM] = 10_240

    speculate: Annotated[AutoOrOff, INHERITED_LM] = "auto"
    max_adapters: Annotated[Count, INHERITED_WORKERS] = 16
    # A decode replica that lacks at most so many text tokens of a prompt prefills them itself.
    local_prefill_tokens: Annotated[int, Field(ge=0, lt=2**32), INHERITED_GATEWAY] = 128
    # How long a request waits for a pool that has no ready replica: enough to add a node.
    replica_wait_seconds: Annotated[Seconds, INHERITED_GATEWAY] = 300
    stall_seconds: Annotated[Amount, INHERITED_WORKERS] = 120

    upgrade: Annotated[Literal["surge", "in-place"], Key(Scope.INHERITED, read_by=())] = "surge"
    devices: Annotated[
        int | None, Field(ge=1, le=64 * MAX_REPLICAS), Key(Scope.MODEL, read_by=())
    ] = None

    @property
    def names(self) -> list[str]:
        """The names that clients may use."""
        if isinstance(self.served_model_name, list):
            return list(dict.fromkeys(self.served_model_name))
        return [self.served_model_name or self.model]

    @property
    def name(self) -> str:
        """The name in logs and the status, and in the response to a request that names none."""
        return self.names[0]


class ClusterSettings(Section):
    """The keys that all of a cluster's models share."""

    ec: Annotated[str, CLUSTER_ALL] = "store://"
    # None means fitted to the memory.
    store_mb: Annotated[Count | None, Key(Scope.CLUSTER, read_by=(Role.STORE,))] = None

    host: Annotated[str, CLUSTER_GATEWAY] = LOOPBACK
    grpc_port: Annotated[Port, CLUSTER_GATEWAY] = GRPC_PORT
    http_port: Annotated[Port, CLUSTER_GATEWAY] = HTTP_PORT
    allow_no_key: Annotated[bool, CLUSTER_GATEWAY] = False
    allow_media_hosts: Annotated[tuple[str, ...], Lax, CLUSTER_GATEWAY] = ()
    allow_public_media: Annotated[bool, CLUSTER_GATEWAY] = True
    media_folder: Annotated[str | None, CLUSTER_GATEWAY] = None
    # Where files and batches are kept. None means nowhere; `triptych serve` fills in a default.
    state: Annotated[StatePlace | None, CLUSTER_GATEWAY] = None
    # Under this name a deployed cluster keeps its pins and adapters there. None names its head.
    cluster_name: Annotated[
        str | None, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$"), CLUSTER_GATEWAY
    ] = None
    tls: Annotated[Tls | None, CLUSTER_GATEWAY] = None
    cluster_tls: Annotated[ClusterTls | None, CLUSTER_ALL] = None
    tenants: Annotated[dict[str, TenantSettings], CLUSTER_GATEWAY] = Field(default_factory=dict)
    # For the keys of TRIPTYCH_API_KEY. None means true if there are several.
    cache_per_key: Annotated[bool | None, CLUSTER_GATEWAY] = None
    limits: Limits = Limits()  # These limits apply to a call until it has named its model.

    kv_transport: Annotated[
        Literal["auto", "shm", "nixl", "tcp"], Key(Scope.CLUSTER, read_by=(Role.STORE, *WORKERS))
    ] = "auto"
    lease_seconds: Annotated[Amount, Key(Scope.CLUSTER, read_by=LM_ROLES)] = 30
    # How long a gateway that is leaving fails its probes, and serves on, before it drains.
    notice_seconds: Annotated[Seconds, CLUSTER_GATEWAY] = 0
    drain_seconds: Annotated[Seconds, CLUSTER_ALL] = 30
    silence_seconds: Annotated[float, Field(ge=1, le=3600), CLUSTER_ALL] = 10

    log_format: Annotated[Literal["text", "json"], CLUSTER_ALL] = "text"
    log_requests: Annotated[bool, Key(Scope.CLUSTER, read_by=GATEWAY + LM_ROLES)] = True
    otlp_endpoint: Annotated[str | None, Field(pattern=r"^https?://"), CLUSTER_GATEWAY] = None

    @property
    def gateway_stop_seconds(self) -> float:
        """The longest that a gateway serves once it has been told to stop."""
        return self.notice_seconds + self.drain_seconds


class Settings(ClusterSettings, ModelSettings):
    """What one replica runs with: the keys of its cluster and of its model."""


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
