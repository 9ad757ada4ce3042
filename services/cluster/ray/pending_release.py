"""Makes a release on a machine that need not hold the models' weights, nor compute with them.

A model's identity is a hash of its weights' bytes. So a hub model that is not cached here is
downloaded and hashed on a node that will need it anyway, whose replicas then find it cached.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray

from triptych.runners.backends.cpu.library import resolve_precision
from triptych.runners.interface.precision import Precision
from triptych.runners.loading.checkpoint import Checkpoint, WeightsSummary, is_local
from triptych.runners.loading.hub import hub_environment, use_hub
from triptych.services.cluster.cluster_folder import state_as_setup_error
from triptych.services.cluster.deploy_record import DeployRecord
from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.ray.kept_store import KeptStore, with_cluster_name
from triptych.services.cluster.ray.named_replica import check_same_trust
from triptych.services.cluster.ray.node_task import DownloadTask, NodeTask
from triptych.services.cluster.ray.placement import nodes_for
from triptych.services.cluster.release import ModelRelease, Release
from triptych.services.config.schema import ClusterConfig, ModelConfig
from triptych.services.config.topology import LM_ROLES, Device, Role
from triptych.services.config.validation import about_model


class PendingRelease:
    """A config that has passed its checks. Both methods raise SetupError."""

    def __init__(self, written: ClusterConfig, say: Callable[[str], object], refresh: bool) -> None:
        """With `refresh`, a hub name that was deployed before moves to its newest commit."""
        self._written = with_cluster_name(written)
        check_same_trust(written)
        store = KeptStore(self._written)
        self._record = DeployRecord(store, say)
        models = []
        with state_as_setup_error():
            if store.folder:
                store.folder.write_heartbeat()  # It also shows that `state` can be written.
            for model in written.models:
                with about_model(model.key):
                    models.append(self._record.at_commits(model, refresh))
        self.config = complete_config(self._written.with_models(*models), download=False)

    def finish(self, keep_waiting: Callable[[str], bool]) -> Release | None:
        """While other nodes work, this calls `keep_waiting` with the reason. That function should
        pause, and may return False to give up."""
        with state_as_setup_error(), contextlib.ExitStack() as cancelling:
            pending = []
            for written, model in zip(self._written.models, self.config.models, strict=True):
                pending.append(_PendingModel(written, model, self._record))
                for task in pending[-1].tasks:
                    cancelling.callback(task.cancel)
            models = {}
            for each in pending:
                for task in each.tasks:
                    while reason := task.waits_for():
                        if not keep_waiting(reason):
                            return None
                with about_model(each.key):
                    models[each.key] = each.result()
            release = Release.of(self.config, models)
            self._record.save()
        return release


class _PendingModel:
    def __init__(self, written: ModelConfig, config: ModelConfig, record: DeployRecord) -> None:
        self.key = config.key
        self._written = written
        self._config = config
        self._record = record
        self._precision = config.precision
        self._probes: list[NodeTask[Precision]] = []
        on_cpus = all(pool.device is Device.CPU for pool in config.pools.values())
        if written.precision is Precision.AUTO and on_cpus:
            if recorded := record.precision(written):
                self._precision = recorded
            else:
                self._probes = _probe_processors(config)
        self._download = None if is_local(config.model) else _download_on_node(config)
        self.tasks: list[NodeTask[Any]] = [*self._probes]
        if self._download:
            self.tasks.append(self._download)

    def result(self) -> ModelRelease:
        if self._probes:
            # bfloat16 is slower than float32 on a processor that has no instructions for it.
            answers = {probe.result() for probe in self._probes}
            self._precision = answers.pop() if len(answers) == 1 else Precision.FLOAT32
            self._record.set_precision(self._written, self._precision)
        config = self._config.model_copy(update={"precision": self._precision})
        weights = self._download.result() if self._download else _summarize(config)
        return ModelRelease.of(config, weights)


def _probe_processors(config: ModelConfig) -> list[NodeTask[Precision]]:
    """Asks each node that could run the model what `auto` means there. It waits for a node of each
    pool that starts with replicas."""
    probe = partial(resolve_precision, Precision.AUTO)
    doing = "choosing a precision"
    first = min(config.pools, key=lambda pool_id: config.pools[pool_id].minimum == 0)
    probes = []
    asked: set[str] = set()
    for pool_id, pool in config.pools.items():
        nodes = {node["NodeID"] for node in nodes_for(pool)}
        probes += [NodeTask(probe, doing, pool_id, pool, node) for node in nodes - asked]
        asked |= nodes
        if not nodes and (pool.minimum or pool_id == first):
            probes.append(NodeTask(probe, doing, pool_id, pool, None))
    return probes


def _download_on_node(config: ModelConfig) -> NodeTask[WeightsSummary]:
    """Chooses a node of the LM, if the model has one, since an encoder needs only some files."""
    pools = {id_: pool for id_, pool in config.pools.items() if pool.role in LM_ROLES}
    pools = pools or config.pools
    here = ray.get_runtime_context().get_node_id()
    places: list[tuple[Any, str | None]] = [
        (pool_id, node["NodeID"]) for pool_id, pool in pools.items() for node in nodes_for(pool)
    ]
    places = places or [(pool_id, None) for pool_id in pools]
    pool_id, node = min(places, key=lambda at: (at[1] == here, pools[at[0]].minimum == 0))
    download = partial(_summarize, config, hub_environment())
    return DownloadTask(download, f"downloading {config.name}", pool_id, pools[pool_id], node)


def _summarize(config: ModelConfig, hub: dict[str, str] | None = None) -> WeightsSummary:
    use_hub(hub or {})
    has_encoders = any(pool.role is Role.ENCODER for pool in config.pools.values())
    by_file = has_encoders and not Path(config.model).is_dir()
    return Checkpoint.open(config.model).summarize(by_file)
