"""A tensor-parallel replica's placement group, with a bundle for each rank."""

import contextlib
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from triptych.runners.loading.hub import hub_environment, use_hub
from triptych.services.cluster.ray.placement import actor_options, resource_demand
from triptych.services.config.topology import Pool
from triptych.services.replica.ranks import RankSpec, run_follower
from triptych.services.runtime.logs import configure_logging


def _in_bundle(pool: Pool, group: Any, rank: int) -> dict[str, Any]:
    strategy = PlacementGroupSchedulingStrategy(group, rank)
    return actor_options(pool) | {"scheduling_strategy": strategy, "label_selector": None}


def placement_options(name: str, pool: Pool, detached: bool, one_node: bool) -> dict[str, Any]:
    """The options for a replica's actor. Ray finds room for all of its ranks, or for none."""
    if pool.ranks == 1:
        return actor_options(pool)
    group = ray.util.placement_group(
        [resource_demand(pool)] * pool.ranks,
        strategy="STRICT_PACK" if one_node else "PACK",
        name=name,
        lifetime="detached" if detached else None,
        bundle_label_selector=[pool.labels] * pool.ranks if pool.labels else None,
    )
    return _in_bundle(pool, group, 0)


def remove_placement_group(name: str) -> None:
    with contextlib.suppress(ValueError):  # A replica with one rank has no group.
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


class _Follower:
    def follow(self, spec: RankSpec, hub: dict[str, str]) -> None:
        use_hub(hub)
        configure_logging(spec.settings.log_format, f"rank-{spec.rank}")
        # Ray shows an actor only its own GPU.
        run_follower(spec, ray.util.get_node_ip_address(), gpu_index=0)


class RankActor:
    """A follower rank's actor. The first rank's actor owns it, so Ray ends the two together."""

    def __init__(self, group: Any, spec: RankSpec) -> None:
        options = _in_bundle(spec.pool, group, spec.rank)
        self._actor = ray.remote(_Follower).options(**options).remote()
        self._following = self._actor.follow.remote(spec, hub_environment())

    def wait(self) -> object:
        try:
            return ray.get(self._following)
        except ray.exceptions.RayError as error:
            return str(error).strip().rpartition("\n")[2]

    def kill(self) -> None:
        ray.kill(self._actor)
