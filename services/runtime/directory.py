"""What a replica knows of its cluster."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field

from triptych.protos.v1.admin_pb2 import PoolStatus, ReplicaStatus
from triptych.runners.loading.checkpoint import WeightsSummary
from triptych.services.config.topology import Size


@dataclass
class ClusterDirectory:
    """A replica's view of its peers and pools, whose lists its launcher may replace at any time.
    Replicas other than gateways read only `stores`."""

    peers: list[str] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    pools: list[PoolStatus] = field(default_factory=list)
    # Replicas that take no work from a gateway: other gateways, and those that come or go.
    others: list[ReplicaStatus] = field(default_factory=list)
    # Pins a pool's size. It blocks, and raises ValueError for a size that the pool cannot have.
    scale: Callable[[str, Size], None] | None = None
    # What a cluster's gateways share, and keep across their restarts. It blocks.
    cluster_store: MutableMapping[str, bytes] = field(default_factory=dict)
    # Of the model that a gateway opens next. Without it, the gateway reads the weights itself.
    weights: WeightsSummary | None = None
