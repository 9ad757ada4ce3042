"""What a replica knows of its cluster."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field

from triptych.protos.v1.admin_pb2 import PoolChange, PoolStatus, ReplicaStatus
from triptych.runners.loading.checkpoint import WeightsSummary
from triptych.services.config.settings import Settings
from triptych.services.config.topology import PoolId, Role, Size


@dataclass(frozen=True)
class WantedModel:
    """A version of a model that a gateway should serve. What is not given, it works out itself."""

    settings: Settings
    compatibility_id: str = ""
    weights: WeightsSummary | None = None
    small_files: dict[str, str] | None = None  # The digests of the checkpoint's other files.
    adapter_digests: dict[str, bytes] = field(default_factory=dict)  # Of the config's, by name.
    is_default: bool = False  # Whether it is the first choice for a request that names no model.

    def version(self) -> object:
        """A gateway reopens the model when this value changes."""
        reloaded = self.settings.values_where(lambda key: key.reloads)
        return self.compatibility_id, reloaded, self.small_files, self.adapter_digests


@dataclass
class ClusterDirectory:
    """A replica's view of its peers and pools, whose lists its launcher may replace at any time.
    Replicas other than gateways read only `stores` and `weights`."""

    peers: list[str] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    weights: WeightsSummary | None = None  # For an encoder: its model's, as they were deployed.
    # By address. Static peers have no pools, and serve their gateway's only model.
    peer_pools: dict[str, PoolId] = field(default_factory=dict)
    changes: list[PoolChange] = field(default_factory=list)
    pools: list[PoolStatus] = field(default_factory=list)
    # Replicas that take no work from a gateway: other gateways, and those that come or go.
    others: list[ReplicaStatus] = field(default_factory=list)
    # Pins pools' sizes. It blocks, and raises ValueError for a size that a pool cannot have.
    scale: Callable[[Mapping[str, Size]], None] | None = None
    # Tells the launcher that a request waits for a pool with no ready replica. It returns at once.
    note_waiting: Callable[[], None] = lambda: None
    # What a cluster's gateways share, and keep across their restarts. It blocks, and may raise
    # StateError, as `scale` may.
    cluster_store: MutableMapping[str, bytes] = field(default_factory=dict)
    models: dict[str, WantedModel] = field(default_factory=dict)  # By their keys.
    has_served_all: bool = False  # Whether any of its gateways has ever had every model ready.

    def peers_of(self, model_key: str) -> list[str]:
        """The addresses of the replicas that run a model."""
        pools = self.peer_pools
        return [p for p in self.peers if p not in pools or pools[p].model == model_key]

    def pools_of(self, model_key: str) -> list[PoolStatus]:
        """The pools that run a model."""
        workers = [pool for pool in self.pools if Role(pool.role).runs_model]
        return [pool for pool in workers if PoolId.parse(pool.name).model == model_key]


def stored_key(model_key: str, name: str) -> str:
    """The key under which the cluster store holds one of a model's entries."""
    return f"{model_key}.{name}" if model_key else name
