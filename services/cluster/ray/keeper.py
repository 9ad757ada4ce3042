"""The supervisor's use of the kept store. It has a thread of its own, since `state` may hang."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from triptych.services.cluster.cluster_folder import HEARTBEAT_SECONDS, state_as_setup_error
from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.ray.kept_store import KeptStore
from triptych.services.cluster.ray.named_replica import NamedReplica
from triptych.services.cluster.ray.pins import PinnedSizes, PinRecords, migrate_pins, pruned
from triptych.services.cluster.release import Release
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.settings import ClusterSettings
from triptych.services.config.topology import Role
from triptych.services.gateway.pipeline.adapter_store import free_other_models
from triptych.services.runtime.state import StateError

log = logging.getLogger(__name__)

PLACE = "kept-in-1"  # `state` and `cluster_name` as JSON, for `undeploy`, which has no config.
PLACE_KEYS = {"state", "cluster_name"}
HEAD_POLL_SECONDS = 0.5
STATE_POLL_SECONDS = 2  # An object store charges for each listing.


@dataclass(frozen=True)
class _Running:
    config: ClusterConfig
    model_keys: frozenset[str]  # The models that are wanted or still have workers.
    has_earlier: bool  # Whether a gateway of an earlier config, or any of other code, remains.


class Keeper:
    """Reads the pins, and deletes what the config has made obsolete."""

    def __init__(self) -> None:
        self.pin_records: PinRecords | None = None  # As last read. They stay while `state` is down.
        self._running: _Running | None = None
        self._place = ""
        self._heartbeat_due = 0.0
        self._adapter_owners: frozenset[str] | None = None  # Whose adapters were last kept.
        self._closing = threading.Event()
        self._is_due = threading.Event()
        self._thread = threading.Thread(target=self._run, name="keeper", daemon=True)

    def follow(self, release: Release, replicas: Sequence[NamedReplica]) -> None:
        """Tells the thread what runs. The first call starts it."""
        workers = {replica.pool.model for replica in replicas if replica.role.runs_model}
        has_earlier = any(
            not r.is_current(release) if r.role is Role.GATEWAY else not r.runs(release.code)
            for r in replicas
        )
        is_first = self._running is None
        self._running = _Running(
            release.config, frozenset(workers | {*release.models}), has_earlier
        )
        if is_first:
            self._thread.start()

    def poll_soon(self) -> None:
        self._is_due.set()

    def close(self) -> None:
        self._closing.set()
        self._is_due.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def _run(self) -> None:
        logged = ""
        while not self._closing.is_set():
            try:
                self.poll()
                logged = ""
            except Exception as error:  # Ray's errors share no base class.
                if repr(error) != logged and not self._closing.is_set():
                    cause = error.detail if isinstance(error, StateError) else repr(error)
                    log.error("Pins and adapters cannot be read or tidied: %s", cause)
                logged = repr(error)
            assert self._running
            is_in_state = self._running.config.cluster_name and self._running.config.state
            self._is_due.wait(STATE_POLL_SECONDS if is_in_state else HEAD_POLL_SECONDS)
            self._is_due.clear()

    def poll(self) -> None:
        """One round of the thread's work."""
        assert self._running
        self._open(self._running.config)
        folder = self._store.folder
        if folder and time.monotonic() >= self._heartbeat_due:
            folder.write_heartbeat()
            self._heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS
        migrate_pins(self._store)
        records = self._pins.read()
        self.pin_records = records

        running = self._running  # Taken after the pins, so that none is of a later config.
        if not running.has_earlier and self._is_open(running.config):
            self._store.move_out_of_head()
            ClusterStore(Section.SECRETS).clear()
        kept = pruned(records, running.config.pools)
        if kept == records and running.model_keys == self._adapter_owners:
            return
        if folder and folder.has_other_users():
            return  # The other Ray cluster's config may have other pools and models.
        self._pins.prune_to(kept)
        self.pin_records = kept
        if running.model_keys != self._adapter_owners:
            free_other_models(self._store, running.model_keys)
            self._adapter_owners = running.model_keys

    def _is_open(self, config: ClusterConfig) -> bool:
        return config.model_dump_json(include=PLACE_KEYS) == self._place

    def _open(self, config: ClusterConfig) -> None:
        if self._is_open(config):
            return
        place = config.model_dump_json(include=PLACE_KEYS)
        ClusterStore(Section.SUPERVISOR)[PLACE] = place.encode()
        self._store = KeptStore(config)
        self._pins = PinnedSizes(self._store)
        self._heartbeat_due = 0.0
        self._place = place


def forget_cluster() -> bool:
    """Deletes all that the cluster keeps. No supervisor or gateway may be running.

    Returns False if its folder in `state` stays, since another Ray cluster uses that.
    """
    place = ClusterStore(Section.SUPERVISOR).get(PLACE, b"{}")
    folder = KeptStore(ClusterSettings.model_validate_json(place)).folder
    with state_as_setup_error():
        is_deleted = folder.leave() if folder else True
    migrate_pins(ClusterStore())  # Those of the first format lie among other programs' keys.
    for section in (Section.GATEWAYS, Section.SUPERVISOR, Section.SECRETS):
        ClusterStore(section).clear()
    return is_deleted
