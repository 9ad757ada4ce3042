"""What the operator chose for every replica of a cluster. schema.py adds the pools."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    Strict,
)

from triptych.runners.interface.precision import Precision

LOOPBACK = "127.0.0.1"
GRPC_PORT = 50051
HTTP_PORT = 8000

Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Port = Annotated[int, Field(ge=0, le=65535)]
Lax = Strict(False)  # Lets a string be an enum's value, and a list a tuple.


def _off_in_yaml(value: object) -> object:
    """YAML 1.1, which Helm follows too, reads a bare `off` as false."""
    return "off" if value is False else value


def _names(value: object) -> object:
    is_list = isinstance(value, list) and value and all(isinstance(n, str) and n for n in value)
    if not isinstance(value, str) and not is_list:
        raise ValueError("should be a name, or a list of names")
    return value


class Section(BaseModel):
    """A mapping in the config file."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Limits(Section):
    """The most that one gateway accepts. docs/reliability.md explains each."""

    requests: Count = 512
    buffered_mb: Amount = 1024
    request_mb: Annotated[float, Field(gt=0, lt=2048)] = 128
    media: Count = 128
    pages: Count = 128
    pixels: Count = 128_000_000
    processed_pixels: Count | None = None  # None means 4,194,304, or the model's default if larger.
    frames: Count | None = None  # None means 256, or the model's default if larger.
    media_seconds: Amount = 14_400
    adapter_mb: Annotated[float, Field(gt=0, le=500)] = 500
    loaded_adapters_mb: Amount | None = None  # None means fitted to the gateway's memory.
    json_depth: Annotated[int, Field(ge=1, le=200)] = 64
    values: Count = 100_000
    request_seconds: Amount = 3600
    client_seconds: Amount = 60
    fetch_seconds: Amount = 20
    redirects: Annotated[int, Field(ge=0)] = 3

    @property
    def request_bytes(self) -> int:
        return int(self.request_mb * 2**20)


class MediaDefaults(Section):
    """Media options for requests that give none. None means the model's own default."""

    min_pixels: Count | None = None
    max_pixels: Count | None = None
    longest_edge: Count | None = None
    num_frames: Count | None = None
    fps: Amount | None = None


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


PemFile = Annotated[str, Field(pattern=r"^[^\x00]+$"), AfterValidator(_absolute)]


class ClusterTls(Section):
    """The files for mutual TLS between services. Every node has them at these paths."""

    ca: PemFile
    cert: PemFile
    key: PemFile


class ModelSettings(Section):
    """The keys that each of a cluster's models has for itself. docs/config.md explains each."""

    model: str  # A hub name, perhaps with @REVISION, or a folder.
    served_model_name: Annotated[str | list[str], PlainValidator(_names)] | None = None
    precision: Annotated[Precision, Lax] = Precision.AUTO  # Resolved before any replica starts.
    model_impl: Literal["auto", "transformers"] = "auto"

    limits: Limits = Limits()
    slo: Slo | None = None
    media: MediaDefaults = MediaDefaults()
    chat_template: str | None = None  # Jinja, in place of the checkpoint's.
    parse_special_tokens: bool = True
    adapters: dict[str, str] = {}  # By name: a folder or a hub name.

    # None means fitted to the machine or the model.
    threads: Count | None = None
    kv_cache_mb: Amount | None = None
    context_length: Annotated[int, Field(ge=2)] | None = None
    max_sequences: Count | None = None
    prefill_tokens: Count | None = None  # The most in one step.
    speculate: Annotated[Literal["auto", "off"], BeforeValidator(_off_in_yaml)] = "auto"

    encoder_cache_tokens: Count | None = None
    max_adapters: Count = 16
    adapter_cache_mb: Amount | None = None  # None means fitted to the memory that is left.

    # A decode replica that lacks at most so many text tokens of a prompt prefills them itself.
    local_prefill_tokens: Annotated[int, Field(ge=0, lt=2**32)] = 128
    # How long a request waits for a pool that has no ready replica: enough to add a node.
    replica_wait_seconds: Seconds = 300
    stall_seconds: Amount = 120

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


class Settings(ModelSettings):
    """The keys of the config that a replica reads: its model's, and the whole cluster's."""

    ec: str = "store://"
    store_mb: Count | None = None  # None means fitted to the memory.

    host: str = LOOPBACK
    grpc_port: Port = GRPC_PORT
    http_port: Port = HTTP_PORT
    allow_no_key: bool = False
    allow_media_hosts: Annotated[tuple[str, ...], Lax] = ()
    allow_public_media: bool = True
    media_folder: str | None = None
    tls: Tls | None = None
    cluster_tls: ClusterTls | None = None
    cache_per_key: bool | None = None  # None means true if there are several API keys.

    kv_transport: Literal["auto", "shm", "nixl", "tcp"] = "auto"
    lease_seconds: Amount = 30
    drain_seconds: Seconds = 30
    silence_seconds: Annotated[float, Field(ge=1, le=3600)] = 10

    log_format: Literal["text", "json"] = "text"
    log_requests: bool = True
    otlp_endpoint: Annotated[str, Field(pattern=r"^https?://")] | None = None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
