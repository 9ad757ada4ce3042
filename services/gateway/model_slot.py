"""One of a gateway's models, through all of its versions."""

import asyncio
import logging
from collections import Counter
from dataclasses import replace

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import STORE_URL, EcConnector
from triptych.protos.v1.admin_pb2 import ModelStatus
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import small_file_digests
from triptych.runners.models.registry import open_model
from triptych.services.config.topology import Role, State, model_of
from triptych.services.gateway.observability.attainment import RecentRequests
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.request.admission import AdmissionControl
from triptych.services.gateway.request.errors import unavailable
from triptych.services.gateway.served_model import ServedModel
from triptych.services.runtime.directory import ClusterDirectory, WantedModel

log = logging.getLogger(__name__)

RETRY_SECONDS = 15  # The pause after a version has failed to open.
# A gateway opens a model anew when one of these changes. Only workers read its other settings.
READ_BY_GATEWAY = {
    *("model", "served_model_name", "limits", "slo", "media", "chat_template", "adapters"),
    *("parse_special_tokens", "local_prefill_tokens", "replica_wait_seconds"),
}


def _version(wanted: WantedModel) -> object:
    settings = wanted.settings.model_dump(include=READ_BY_GATEWAY)
    return wanted.compatibility_id, settings, wanted.small_files, wanted.adapter_digests


class ModelSlot:
    """Has the version that gets new requests, those that finish old ones, and what outlasts both:
    the model's limits, metrics and latest requests."""

    def __init__(
        self,
        key: str,
        wanted: WantedModel,
        ec: EcConnector,
        directory: ClusterDirectory,
        channel_config: ChannelConfig,
        metrics: Metrics,
    ) -> None:
        self.key, self.settings, self.metrics = key, wanted.settings, metrics
        self._ec, self._directory, self._channel_config = ec, directory, channel_config
        self.admission, self.recent = AdmissionControl(wanted.settings.limits), RecentRequests()
        self.current: ServedModel | None = None
        # Each version that has been replaced, with the task that will close it.
        self.old: dict[ServedModel, asyncio.Task[None]] = {}
        self.failure = ""  # Why the wanted version is not open.
        self._version: object = None
        self._opening: tuple[object, asyncio.Task[None]] | None = None

    def open_first(self, wanted: WantedModel) -> None:
        """Opens a version before the gateway starts, as this node has it. Raises SetupError."""
        files = wanted.small_files and small_file_digests(wanted.settings.model)
        self.current = self.open(wanted)
        opened = replace(wanted, compatibility_id=self.compatibility_id, small_files=files)
        # With an adapter missing, the rest is served while `follow` reports that and tries again.
        self._version = None if self.current.adapters.failure else _version(opened)

    def open(self, wanted: WantedModel, node: str = "this node") -> ServedModel:
        settings = wanted.settings
        family = open_model(settings.model, settings.model_impl, wanted.weights)
        shared = self._ec, self._directory, self.metrics, self._channel_config
        model = ServedModel(settings, family, *shared, self.key)
        model.adapters.open(wanted.adapter_digests, node)
        return model

    def follow(self, wanted: WantedModel | None, node: str) -> None:
        """Begins to switch to a version, unless that is in use. None ends the model."""
        version = wanted and _version(wanted)
        if self._opening and self._opening[0] != version and (self.failure or not wanted):
            self._opening[1].cancel()  # If it has failed, it is only waiting to try again.
            self._opening, self.failure = None, ""
        if not wanted:
            self._replace(None)
            self._version = None
        elif not self._opening and version != self._version:
            self._opening = version, asyncio.create_task(self._switch(wanted, node))

    async def _switch(self, wanted: WantedModel, node: str) -> None:
        source = wanted.settings.model
        try:
            files = await asyncio.to_thread(small_file_digests, source)
            if other := min(files.items() ^ (wanted.small_files or files).items(), default=None):
                raise SetupError(f"{source}/{other[0]} on {node} is not as it was deployed")
            model = await asyncio.to_thread(self.open, wanted, node)
            if model.peers.compatibility_id != wanted.compatibility_id:
                await model.close()
                raise SetupError(f"{source} has other content on {node}")
            if model.adapters.failure:
                await model.close()
                raise SetupError(model.adapters.failure)
            await self.switch_to(model)
            self._version, self.failure = _version(wanted), ""
        except Exception as error:
            self.note_failure(error)
            await asyncio.sleep(RETRY_SECONDS)
            self.failure = "" if self.current else self.failure
        self._opening = None

    def note_failure(self, error: Exception) -> None:
        if not isinstance(error, SetupError):
            log.error("%s could not be opened.", self.settings.name, exc_info=error)
        self.failure = f"failed: {error if isinstance(error, SetupError) else repr(error)}"

    async def switch_to(self, model: ServedModel) -> None:
        """Gives new requests to `model`. The old version closes when its last request ends."""
        model.start()
        try:
            await model.peers.poll_all()
        except asyncio.CancelledError:
            await model.close()
            raise
        self.settings, self.admission.limits = model.settings, model.settings.limits
        self._replace(model)

    def _replace(self, model: ServedModel | None) -> None:
        old, self.current = self.current, model
        if old:
            self.old[old] = closing = asyncio.create_task(old.close_when_idle())
            closing.add_done_callback(lambda _: self.old.pop(old))

    async def opened(self) -> "ModelSlot":
        """Waits while its first version is being opened, which takes some seconds."""
        while not self.current and self._opening and not self.failure:
            await asyncio.sleep(0.05)
        return self

    def serving(self) -> ServedModel:
        """The version for a new request. Raises RequestError."""
        if not self.current:  # The cause may name the node's files, so only admins see it.
            state = "has failed to load" if self.failure else "is not loaded yet"
            raise unavailable(f"{self.settings.name} {state}")
        return self.current

    @property
    def versions(self) -> list[ServedModel]:
        return [*filter(None, [self.current]), *self.old]

    @property
    def compatibility_id(self) -> str:
        return self.current.peers.compatibility_id if self.current else ""

    def ready(self) -> bool:
        """Whether each pool that the model needs has its minimum of ready replicas."""
        if not (model := self.current):
            return False
        peers, pools = model.peers, self._directory.pools
        needs_store = self.settings.ec == STORE_URL and model.has_lm and model.has_encoder
        counts = Counter(p.status.pool for p in peers.all() if p.status.state == State.READY)
        complete = all(
            counts[pool.name] >= pool.minimum
            for pool in pools
            if (Role(pool.role).runs_model and model_of(pool.name) == self.key)
            or (pool.role == Role.STORE and needs_store)
        )
        if model.has_encoder and not pools:  # Peers that are listed by address have no pools.
            complete = all(map(peers.ready, [Role.ENCODER, *[Role.STORE] * needs_store]))
        return complete and (bool(peers.prefill_candidates()) or not model.has_lm)

    def status(self) -> ModelStatus:
        return ModelStatus(
            key=self.key,
            name=self.settings.name,
            tier=self.current.tier if self.current else "",
            ready=self.ready(),
            message=self.failure,
            slo=self.recent.status(self.settings.slo) if self.settings.slo else None,
            compatibility_id=self.compatibility_id,
            updating=bool(self._opening),
            old_requests=sum(model.requests for model in list(self.old)),
            units_queued=sum(model.coordinator.dispatcher.units for model in self.versions),
        )

    async def close(self) -> None:
        if self._opening:
            self._opening[1].cancel()
        for model in self.versions:
            await model.close()
