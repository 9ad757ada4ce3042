"""The supervisor's decisions for one model: its pools' sizes, role switches and its rollout."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from triptych.services.cluster.autoscaler import Autoscaler
from triptych.services.cluster.ray.replica_handle import ReplicaHandle
from triptych.services.cluster.ray.served_configs import ServedConfigs
from triptych.services.cluster.release import ModelRelease, Release
from triptych.services.cluster.rollout import next_step, role_switches, within_budget
from triptych.services.cluster.size_changes import SizeChanges
from triptych.services.cluster.slo_needs import Backlog, Need, SloNeeds
from triptych.services.config.schema import Config
from triptych.services.config.topology import AUTO, Pool, Role, Size, model_of
from triptych.services.runtime.load import Load

log = logging.getLogger(__name__)

PLAN_SECONDS = 4  # Between two workings-out of what an SLO needs.

Start = Callable[[Release, str], None]


def existing_sizes(
    release: Release, pools: Mapping[str, Pool], replicas: Sequence[ReplicaHandle]
) -> dict[str, int]:
    counts = Counter((r.pool, r.is_current(release)) for r in replicas if not r.retiring)
    return {name: max(counts[name, True], counts[name, False]) for name in pools}


class ModelControl:
    """It goes on after its model has left the config, until the last replica has."""

    def __init__(self, key: str, changes: SizeChanges, start: Start) -> None:
        self._key, self._changes, self._start = key, changes, start
        self._autoscaler, self._slo_needs = Autoscaler(), SloNeeds()
        self.served_configs = ServedConfigs(key)
        self.offer: ModelRelease | None = None  # The version that gateways should serve, if known.
        self.planner_failure = ""
        self._needs: dict[str, Need] = {}
        self._planned_at = 0.0

    def reconcile(
        self, release: Release, replicas: Sequence[ReplicaHandle], pins: Mapping[str, Size]
    ) -> dict[str, int]:
        """Switches, starts and retires the model's replicas, and returns its pools' sizes."""
        key, model = self._key, release.models.get(self._key)
        own = {r.name: r for r in replicas if r.role.runs_model and model_of(r.pool) == key}
        gateways = [r for r in replicas if r.role is Role.GATEWAY]
        pools = model.config.pools if model else {}
        sizes = (
            self._sizes(release, model.config, list(own.values()), gateways, pins) if model else {}
        )

        # A gateway of an earlier release would take a switch for a call of the other kind.
        if all(gateway.is_current(release) for gateway in gateways):
            idle_first = sorted(own.values(), key=lambda r: Load.of(r.status).requests_running)
            views = [replica.view(release, key) for replica in idle_first]
            for name, pool in role_switches(views, pools, sizes).items():
                log.info("%s switches to %s.", own[name].status.id, pool)
                own[name].switch_to(pool, pools[pool].role)

        workers = [replica.view(release, key) for replica in own.values()]
        views = [gateway.view(release, key) for gateway in gateways]
        served, old_requests = {v.model for v in views}, any(v.old_requests for v in views)
        earlier = self.served_configs.earlier(model, served, old_requests)
        encoders = {
            id_: own_pool for id_, old in earlier.items() if (own_pool := _encoder_pool(old, pins))
        }
        wanted, in_place = "", False
        if model:
            wanted, in_place = model.compatibility_id, model.config.upgrade == "in-place"
        step = next_step(workers + views, pools, sizes, wanted, in_place, encoders if model else {})
        for name in own.keys() & set(step.retire):
            own[name].retire()
        if model:
            for id_ in step.revive:
                old = replace(model, config=earlier[id_], compatibility_id=id_)
                self._start(replace(release, models={key: old}), encoders[id_])
            if devices := model.config.devices:
                step.start = within_budget(step.start, workers, pools, sizes, devices)
            for pool in step.start:
                self._start(release, pool)
            self.offer = self.served_configs.offer(model if step.switch else None, release.code)
        return sizes

    def _sizes(
        self,
        release: Release,
        config: Config,
        own: Sequence[ReplicaHandle],
        gateways: Sequence[ReplicaHandle],
        pins: Mapping[str, Size],
    ) -> dict[str, int]:
        pools, now = config.pools, time.monotonic()
        existing = existing_sizes(release, pools, own)
        ready = {name: [r for r in own if r.pool == name and r.ready] for name in pools}
        units = sum(gateway.model(self._key).units_queued for gateway in gateways if gateway.ready)
        wanted = {name: pins.get(name, pool.size) for name, pool in pools.items()}
        if not config.slo or AUTO not in wanted.values():
            self._needs, self.planner_failure = {}, ""
        elif now > self._planned_at + PLAN_SECONDS:
            self._planned_at = now
            try:
                self._needs = self._plan(release, config, wanted, ready, gateways, units)
                self.planner_failure = ""
            except Exception as error:
                if not self.planner_failure:
                    log.exception("The planner failed; the pools keep their sizes.")
                self.planner_failure = f"keeps its size, since the planner failed: {error!r}"
        if self.planner_failure:
            held = self._autoscaler.present_sizes(pools, existing)
            pins = {name: held[name] if size == AUTO else size for name, size in wanted.items()}
        statuses = {name: [r.status for r in replicas] for name, replicas in ready.items()}
        given = units, self._needs, config.devices
        sizes = self._autoscaler.sizes(pools, pins, statuses, existing, now, *given)
        self._changes.note(sizes, existing, self._autoscaler.reasons)
        return sizes

    def _plan(
        self,
        release: Release,
        config: Config,
        wanted: Mapping[str, Size],
        ready: Mapping[str, Sequence[ReplicaHandle]],
        gateways: Sequence[ReplicaHandle],
        units: int,
    ) -> dict[str, Need]:
        """Works from the measurements that it asked for last time."""
        workers = [replica for replicas in ready.values() for replica in replicas]
        asked = [r for r in (*workers, *gateways) if r.ready and r.is_current(release)]
        for replica in asked:
            replica.request_measurements()
        reports = [(r, r.measurements) for r in asked if r.measurements]
        requests = [m.requests[self._key] for _, m in reports if self._key in m.requests]
        if not requests:  # No gateway has answered yet, which is not the same as no traffic.
            return self._needs
        measured = {name: [m for r, m in reports if r.pool == name] for name in ready}
        backlog = Backlog(units, sum(Load.of(r.status).prefill_tokens_queued for r in workers))
        counts = {name: len(replicas) for name, replicas in ready.items()}
        now = self._planned_at
        return self._slo_needs.needs(config, wanted, counts, measured, requests, backlog, now)


def _encoder_pool(config: Config, pins: Mapping[str, Size]) -> str | None:
    """The name of an encoder pool that the operator has not set to zero, if there is one."""
    encoders = {name: pool for name, pool in config.pools.items() if pool.role is Role.ENCODER}
    return next((name for name, pool in encoders.items() if pins.get(name, pool.size) != 0), None)
