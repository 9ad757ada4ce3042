"""The typed report in which a replica tells routers and the autoscaler how busy it is."""

from collections.abc import Sequence

from pydantic import BaseModel

from triptych.protos.v1.admin_pb2 import ReplicaStatus


class Load(BaseModel, frozen=True):
    """A service sets the fields that apply to it, and those become its replica's public gauges.

    The gauges also carry the report between processes, so that any two releases can read each
    other's during an upgrade. docs/observability.md describes each field.
    """

    # Gateways, and for the first field LM replicas too.
    requests_running: int = 0
    ready: bool = True
    old_requests: int = 0
    buffered_bytes: int = 0
    units_queued: int = 0
    # Encoders, and for the first field gateways too.
    units_pending: int = 0
    units_encoded: int = 0
    files_pending: int = 0
    unit_bytes: int = 0
    unit_seconds: float = 0
    batch_units: int = 0
    # LM replicas, and for the first two fields encoders too.
    busy_seconds: float = 0
    threads: int = 0
    requests_waiting: int = 0
    requests_decoding: int = 0
    prefill_tokens_queued: int = 0
    token_seconds: float = 0
    preemptions: int = 0
    kv_blocks: int = 0
    kv_blocks_used: int = 0
    kv_blocks_cached: int = 0
    kv_leases: int = 0
    encoder_cache_tokens: int = 0
    context_length: int = 0
    # Stores.
    entries: int = 0
    bytes: int = 0
    evictions: int = 0

    @classmethod
    def of(cls, status: ReplicaStatus) -> "Load":
        return cls.model_validate(dict(status.gauges))

    def gauges(self) -> dict[str, float]:
        return self.model_dump(exclude_unset=True)


def replica_gauges(loads: Sequence[Load]) -> dict[str, float]:
    """Merges the reports of one replica's services. An encoder and an LM there share a device, so
    their busy times add up."""
    gauges: dict[str, float] = {}
    for load in loads:
        gauges |= load.gauges()
    if "busy_seconds" in gauges:
        gauges["busy_seconds"] = sum(load.busy_seconds for load in loads)
    return gauges
