"""A replica's load: one message for each service, and the public gauges derived from those."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from triptych.protos.v1.admin_pb2 import (
    EncoderLoad,
    GatewayLoad,
    LmLoad,
    ReplicaLoad,
    ReplicaStatus,
    StoreLoad,
)

ServiceLoad = GatewayLoad | EncoderLoad | LmLoad | StoreLoad

_FIELD_OF = {GatewayLoad: "gateway", EncoderLoad: "encoder", LmLoad: "lm", StoreLoad: "store"}


def set_load(status: ReplicaStatus, loads: Iterable[Any]) -> None:
    """Puts the load of each of a replica's services into its status."""
    for load in loads:
        if isinstance(load, Load):
            status.load.MergeFrom(load.typed())
        else:
            getattr(status.load, _FIELD_OF[type(load)]).CopyFrom(load)
    set_gauges(status)


def set_gauges(status: ReplicaStatus) -> None:
    """Derives the public gauges from the status's load. Each field is a gauge of the same name."""
    for _, load in status.load.ListFields():
        for field in load.DESCRIPTOR.fields:
            status.gauges[field.name] = getattr(load, field.name)
    if "busy_seconds" in status.gauges:
        status.gauges["busy_seconds"] = busy_seconds(status.load)


def busy_seconds(load: ReplicaLoad) -> float:
    """An encoder and an LM in one replica share a device, so their busy times add up."""
    return load.encoder.busy_seconds + load.lm.busy_seconds


def load_of(status: ReplicaStatus) -> ReplicaLoad:
    return status.load if status.HasField("load") else Load.of(status).typed()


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

    def typed(self) -> ReplicaLoad:
        given = self.model_dump(exclude_unset=True)
        load = ReplicaLoad()
        marks = {"gateway": "ready", "encoder": "batch_units", "lm": "kv_blocks", "store": "bytes"}
        for kind, name in _FIELD_OF.items():
            if marks[name] in given:
                own = {k: v for k, v in given.items() if k in kind.DESCRIPTOR.fields_by_name}
                getattr(load, name).CopyFrom(kind(**own))
        return load


def replica_gauges(loads: Sequence[Any]) -> dict[str, float]:
    status = ReplicaStatus()
    set_load(status, loads)
    return dict(status.gauges)
