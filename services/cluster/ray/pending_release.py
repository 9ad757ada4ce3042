"""Makes a release on a machine that need not hold the model's weights.

A model's identity is a hash of its weights' bytes. So a hub model that is not cached here is
downloaded and hashed on a node that will need it anyway, whose replicas then find it cached.
"""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint, WeightsSummary, at_commit, is_local
from triptych.runners.loading.hub import hub_environment, use_hub
from triptych.services.cluster.ray.placement import actor_options, nodes_for, pending_reason
from triptych.services.cluster.release import ModelRelease, Release
from triptych.services.config.schema import ClusterConfig, ModelConfig
from triptych.services.config.validation import about_model


def _summarize(model: str, hub: dict[str, str]) -> WeightsSummary | SetupError:
    use_hub(hub)
    try:
        return Checkpoint.open(model).summarize()
    except SetupError as error:
        return error  # Ray would wrap a raised one in its traceback.


def make_release(config: ClusterConfig, keep_waiting: Callable[[str], bool]) -> Release | None:
    """Returns the release of a completed config. Raises SetupError.

    While another node works, this calls `keep_waiting` with the reason. That function should
    pause, and may return False to give up.
    """
    pending = {model.key: _PendingModel(model) for model in config.models}
    models = {}
    for key, each in pending.items():
        while not each.is_done():
            if not keep_waiting(each.waits_for()):
                for abandoned in pending.values():
                    abandoned.cancel()
                return None
        with about_model(key):
            models[key] = each.result()
    return Release.of(config, models)


class _PendingModel:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config.model_copy(update={"model": at_commit(config.model)})
        self._call: Any = None
        if is_local(self._config.model):
            return
        pools = config.pools
        self._pool = min(pools, key=lambda pool_id: pools[pool_id].minimum == 0)
        here = ray.get_runtime_context().get_node_id()
        nodes = [node["NodeID"] for pool in pools.values() for node in nodes_for(pool)]
        if nodes:
            # The task reserves nothing, since running replicas may hold all that the node has.
            node = min(nodes, key=lambda node: node == here)
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": strategy}
        else:  # It asks for what a replica would, so that Ray's autoscaler adds such a node.
            options = actor_options(pools[self._pool])
        task = ray.remote(max_calls=1)(_summarize).options(**options)
        self._call = task.remote(self._config.model, hub_environment())
        self._has_node = bool(nodes)

    def is_done(self) -> bool:
        return self._call is None or bool(ray.wait([self._call], timeout=0)[0])

    def result(self) -> ModelRelease:
        config = self._config
        if self._call is None:
            return ModelRelease.of(config)
        try:
            weights = ray.get(self._call)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise SetupError(f"no node could download {config.model}: {cause}") from None
        if isinstance(weights, SetupError):
            raise weights
        return ModelRelease.of(config, weights)

    def waits_for(self) -> str:
        reason = None if self._has_node else pending_reason(self._config.pools[self._pool], 0)
        if reason:
            return f"{self._pool} {reason}"
        return f"a node that will run {self._config.name} is downloading it"

    def cancel(self) -> None:
        if self._call is not None:
            ray.cancel(self._call, force=True)
