"""Roles, and the pools that a topology makes of them."""

from dataclasses import dataclass, field
from enum import StrEnum

from triptych.runners.errors import SetupError


class Role(StrEnum):
    GATEWAY = "gateway"
    STORE = "store"
    ENCODER = "encoder"
    PREFILL = "prefill"
    DECODE = "decode"
    LM = "lm"  # Prefill and decode.


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    UNREACHABLE = "unreachable"
    INCOMPATIBLE = "incompatible"


class Topology(StrEnum):
    """A hyphen is a boundary between processes."""

    E_PD = "e-pd"
    E_P_D = "e-p-d"
    EP_D = "ep-d"
    EPD = "epd"


@dataclass(frozen=True)
class Pool:
    name: str
    role: Role
    replicas: int = 1
    hosts_encoder: bool = False  # For a prefill or lm pool.


@dataclass
class Directory:
    """The addresses that a replica knows. A launcher may replace the lists at any time."""

    peers: list[str] = field(default_factory=list)  # Only a gateway needs these.
    stores: list[str] = field(default_factory=list)


def plan_pools(topology: Topology, encoders: int, has_media: bool, needs_store: bool) -> list[Pool]:
    apart = has_media and topology.startswith("e-")
    if encoders != 1 and not apart:
        cause = f"{topology} has no encoder pool" if has_media else "this model is text-only"
        raise SetupError(f"--encoders {encoders} cannot be honoured: {cause}")
    pools = [Pool("gateway", Role.GATEWAY)]
    if has_media and needs_store:
        pools.append(Pool("store", Role.STORE))
    if apart:
        pools.append(Pool("encoder", Role.ENCODER, encoders))
    hosts_encoder = has_media and not apart
    if topology.endswith("pd"):
        return [*pools, Pool("lm", Role.LM, hosts_encoder=hosts_encoder)]
    prefill = Pool("prefill", Role.PREFILL, hosts_encoder=hosts_encoder)
    return [*pools, prefill, Pool("decode", Role.DECODE)]
