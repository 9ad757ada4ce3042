"""Refuses a config whose replicas could not talk to those that are running."""

from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.ray.named_replica import NamedReplica, replica_names
from triptych.services.cluster.release import trust_id
from triptych.services.config.schema import ClusterConfig


def check_same_trust(config: ClusterConfig) -> None:
    """An upgrade runs old and new replicas side by side, so both must trust one CA, or none."""
    for name in replica_names():
        running = NamedReplica(name, None).revision.partition("-")[2]
        if running == trust_id(config):
            continue
        if running and config.cluster_tls:
            change = "its `ca` cannot move to another path"
        else:
            change = f"it cannot be turned {'off' if running else 'on'}"
        raise SetupError(
            f"cluster_tls: {change} while the cluster runs, since old and new replicas could not "
            "reach each other. Nothing was changed. Undeploy first, or start a second cluster"
        )
