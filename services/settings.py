"""What the operator chose. Every replica of a cluster gets the same settings."""

from dataclasses import dataclass

from triptych.runners.precision import Precision

LOOPBACK = "127.0.0.1"
GRPC_PORT = 50051
HTTP_PORT = 8000


@dataclass(frozen=True)
class Settings:
    model: str  # A hub name or an absolute path.
    served_name: str
    precision: Precision = Precision.FLOAT32  # Never AUTO: the launcher resolves that.
    ec_url: str = "store://"

    host: str = LOOPBACK
    grpc_port: int = GRPC_PORT
    http_port: int = HTTP_PORT
    media_hosts: tuple[str, ...] = ()

    # None means fitted to the machine or the model.
    threads: int | None = None
    kv_cache_mb: float | None = None
    context_length: int | None = None

    store_mb: int = 1024
    encoder_cache_tokens: int = 8192
    max_sequences: int = 256
    prefill_tokens: int = 256  # The most in one step.

    lease_seconds: float = 30
    # How long a request waits for a pool that has no ready replica. Ray replaces one sooner.
    replica_wait_seconds: float = 60
    drain_seconds: float = 30


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
