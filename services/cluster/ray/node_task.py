"""A function that must run on a node of some pool, before that pool has replicas."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.download_progress import reporting_downloads
from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.ray.placement import actor_options, pending_reason
from triptych.services.config.topology import Pool, PoolId

T = TypeVar("T")

PROGRESS_PREFIX = "progress-1/"  # Then comes a download's random id.


def _returning_errors(function: Callable[[], T]) -> T | SetupError:
    try:
        return function()
    except SetupError as error:
        return error  # Ray would wrap a raised one in its traceback.


class NodeTask(Generic[T]):
    def __init__(
        self, function: Callable[[], T], doing: str, pool_id: PoolId, pool: Pool, node: str | None
    ) -> None:
        """`doing` is a phrase such as "downloading a/b". With no `node`, it waits for one."""
        self._doing = doing
        self._pool_id = pool_id
        self._pool = pool
        self._node = node
        if node:  # It reserves nothing, since running replicas may hold all that the node has.
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": strategy}
        else:  # It asks for what a replica would, so that Ray's autoscaler adds such a node.
            options = actor_options(pool)
        task = ray.remote(max_calls=1)(_returning_errors).options(**options)
        self._call: Any = task.remote(function)

    def waits_for(self) -> str:
        """Returns "" once the task has ended."""
        if ray.wait([self._call], timeout=0)[0]:
            return ""
        reason = None if self._node else pending_reason(self._pool, 0)
        return f"{self._pool_id} {reason or f'has a node {self._progress() or self._doing}'}"

    def _progress(self) -> str:
        return ""

    def result(self) -> T:
        """Raises SetupError."""
        try:
            result: T | SetupError = ray.get(self._call)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise SetupError(f"a node of {self._pool_id} failed {self._doing}: {cause}") from None
        if isinstance(result, SetupError):
            raise result
        return result

    def cancel(self) -> None:
        """Does nothing to a task that has ended."""
        ray.cancel(self._call, force=True)


def _publishing_progress(key: str, function: Callable[[], T]) -> T:
    store = ClusterStore(Section.SUPERVISOR)

    def publish(phrase: str) -> None:
        if phrase:
            store[key] = phrase.encode()

    with reporting_downloads(publish):
        return function()


class DownloadTask(NodeTask[T]):
    """A task that downloads weights, and says how far it is through Ray's head."""

    def __init__(
        self, function: Callable[[], T], doing: str, pool_id: PoolId, pool: Pool, node: str | None
    ) -> None:
        self._store = ClusterStore(Section.SUPERVISOR)
        self._key = PROGRESS_PREFIX + secrets.token_hex(8)
        publishing = partial(_publishing_progress, self._key, function)
        super().__init__(publishing, doing, pool_id, pool, node)

    def _progress(self) -> str:
        return self._store.get(self._key, b"").decode()

    def cancel(self) -> None:
        super().cancel()
        self._store.discard(self._key)
