"""A tensor-parallel replica's placement group, with a bundle for each rank."""

import contextlib
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from triptych.services.cluster.placement import actor_options, demand
from triptych.services.logs import configure_logging
from triptych.services.ranks import Orders, follow
from triptych.services.topology import Pool


def _in_bundle(pool: Pool, group: Any, rank: int) -> dict[str, Any]:
    strategy = PlacementGroupSchedulingStrategy(group, rank)
    return actor_options(pool) | {"scheduling_strategy": strategy, "label_selector": None}


def place(name: str, pool: Pool, detached: bool) -> dict[str, Any]:
    """The options for a replica's actor. Ray finds room for all of its ranks, or for none."""
    if pool.ranks == 1:
        return actor_options(pool)
    group = ray.util.placement_group(
        [demand(pool)] * pool.ranks,
        strategy="PACK",
        name=name,
        lifetime="detached" if detached else None,
        bundle_label_selector=[pool.labels] * pool.ranks if pool.labels else None,
    )
    return _in_bundle(pool, group, 0)


def vacate(name: str) -> None:
    with contextlib.suppress(ValueError):  # It has one rank.
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


class _Follower:
    def follow(self, orders: Orders) -> None:
        configure_logging(orders.settings.log_format, f"rank-{orders.rank}")
        follow(orders, ray.util.get_node_ip_address(), gpu_index=0)  # Ray shows it only its own.


class RankActor:
    """Owned by the first rank's actor, so Ray ends it when that process ends."""

    def __init__(self, group: Any, orders: Orders) -> None:
        options = _in_bundle(orders.pool, group, orders.rank)
        self._actor = ray.remote(_Follower).options(**options).remote()
        self._following = self._actor.follow.remote(orders)

    def wait(self) -> object:
        try:
            return ray.get(self._following)
        except ray.exceptions.RayError as error:
            return str(error).strip().rpartition("\n")[2]

    def kill(self) -> None:
        ray.kill(self._actor)
