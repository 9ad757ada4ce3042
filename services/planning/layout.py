"""A cluster as the planner sees it: each pool's type of node and its size."""

from collections.abc import Mapping
from dataclasses import dataclass

from triptych.services.config.settings import Settings
from triptych.services.config.topology import Role, Topology
from triptych.services.planning.profile import Profile

LOCAL_PREFILL_TOKENS: int = Settings.model_fields["local_prefill_tokens"].default
LINK_GBPS = 10.0


@dataclass(frozen=True)
class Layout:
    topology: Topology
    nodes: Mapping[Role, Profile]  # In the order that a request meets them.
    sizes: Mapping[Role, int]
    one_machine: bool = False  # All replicas then share one device.
    link_gbps: float = LINK_GBPS

    @property
    def prefills(self) -> Role:
        return Role.LM if Role.LM in self.nodes else Role.PREFILL

    @property
    def decodes(self) -> Role:
        return Role.LM if Role.LM in self.nodes else Role.DECODE

    @property
    def encodes(self) -> Role:
        return Role.ENCODER if Role.ENCODER in self.nodes else self.prefills

    def replica_devices(self, role: Role) -> int:
        return 1 if role is Role.ENCODER else self.nodes[role].tensor_parallel
