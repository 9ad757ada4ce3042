"""What a gateway does for its clients, whichever protocol they speak."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import STORE_URL, EcConnector
from triptych.protos.v1.admin_pb2 import ClusterStatus, ReplicaStatus
from triptych.runners.execution.family import ModelFamily
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Role, Size, State
from triptych.services.gateway.call import ClientCall
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.observability.request_log import RequestLog
from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.request import errors
from triptych.services.gateway.request.admission import AdmissionControl
from triptych.services.gateway.request.result import RequestResult
from triptych.services.gateway.served_model import ServedModel
from triptych.services.runtime.directory import ClusterDirectory
from triptych.services.runtime.keys import Keys, bearer_token
from triptych.services.runtime.load import Load

# A request that arrives this soon into a drain was sent before its client could know.
LATE_ARRIVAL_SECONDS = 1.0


class Gateway:
    """Admits clients' calls, and holds the served model, the metrics and the request log."""

    def __init__(
        self,
        settings: Settings,
        family: ModelFamily,
        ec: EcConnector,
        directory: ClusterDirectory,
        channel_config: ChannelConfig,
        own_status: Callable[[], ReplicaStatus],
    ) -> None:
        self._ec, self._directory, self._channel_config = ec, directory, channel_config
        self._own_status = own_status
        self._drain_began: float | None = None
        self._id, self._needs_store = own_status().id, settings.ec == STORE_URL
        self.keys, self.metrics = Keys.from_environment(), Metrics(self.known_status)
        self._settings, self._admission = settings, AdmissionControl(settings.limits)
        self.request_log = RequestLog(settings, self.metrics)
        self.model = self.open_model(settings, family)
        # Each model that has been replaced, with the task that will close it.
        self._old_models: dict[ServedModel, asyncio.Task[None]] = {}
        self._has_been_ready = False

    def open_model(self, settings: Settings, family: ModelFamily) -> ServedModel:
        return ServedModel(
            settings, family, self._ec, self._directory, self.metrics, self._channel_config
        )

    async def switch_to(self, model: ServedModel) -> None:
        """Gives new requests to `model`. The old model closes when its last request ends."""
        model.start()
        await model.peers.poll_all()
        old, self.model = self.model, model
        self._old_models[old] = closing = asyncio.create_task(old.close_when_idle())
        closing.add_done_callback(lambda _: self._old_models.pop(old))

    def load(self) -> Load:
        models = [self.model, *self._old_models]
        return Load(
            requests_running=sum(model.requests for model in models),
            buffered_bytes=self._admission.bytes,
            ready=self.ready(),
            old_requests=sum(model.requests for model in self._old_models),
            units_pending=sum(len(model.coordinator) for model in models),
            units_queued=sum(model.coordinator.dispatcher.units for model in models),
        )

    def begin_drain(self) -> None:
        self._drain_began = time.monotonic()

    def busy(self) -> bool:
        awaits_late_arrivals = self._drain_began is not None and self._admits_requests()
        return awaits_late_arrivals or self._admission.tickets > 0

    def _admits_requests(self) -> bool:
        return not self._drain_began or time.monotonic() - self._drain_began < LATE_ARRIVAL_SECONDS

    def ready(self) -> bool:
        """Whether every pool has its minimum of ready replicas, and no drain has begun."""
        model, peers, pools = self.model, self.model.peers, self._directory.pools
        counts = Counter(p.status.pool for p in peers.all() if p.status.state == State.READY)
        complete = all(counts[p.name] >= p.minimum for p in pools if p.role != Role.GATEWAY)
        if model.has_encoder and not pools:  # Peers that are listed by address have no pools.
            stores = [Role.STORE] if self._needs_store and model.has_lm else []
            complete = all(map(peers.ready, [Role.ENCODER, *stores]))
        can_prefill = bool(peers.prefill_candidates()) or not model.has_lm
        ready = complete and can_prefill and not self._drain_began
        self._has_been_ready |= ready
        return ready

    def accepting(self) -> bool:
        """Like `ready`, but stays true while a replica is replaced, since requests wait for it."""
        return (self.ready() or self._has_been_ready) and not self._drain_began

    def known_status(self) -> ClusterStatus:
        """Returns the cluster's status as of the last polls, with no call to any replica."""
        known = [*(p.status for p in self.model.peers.all()), *self._directory.others]
        replicas = {r.id or r.address: r for r in [*known, self._own_status()]}
        order = {role.value: index for index, role in enumerate(Role)}
        ordered = sorted(replicas.values(), key=lambda r: (order.get(r.role, len(order)), r.id))
        name, pools = self.model.info().name, self._directory.pools
        return ClusterStatus(
            model=name, tier=self.model.tier, ready=self.ready(), replicas=ordered, pools=pools
        )

    async def status(self) -> ClusterStatus:
        peers = self.model.peers
        await asyncio.gather(*map(peers.poll, peers.all()))
        return self.known_status()

    async def scale(self, pool: str, size: Size) -> None:
        if not self._directory.scale:
            raise errors.invalid("pool", "only a cluster on Ray can change its size")
        try:
            await asyncio.to_thread(self._directory.scale, pool, size)
        except ValueError as error:
            raise errors.invalid("", str(error)) from None

    @contextlib.asynccontextmanager
    async def admit(
        self, headers: Mapping[str, str], disconnect: type[Exception]
    ) -> AsyncIterator[ClientCall]:
        """Admits a call, and records its outcome when the context ends.

        Leaving the context, for any reason, stops the call's work in every stage. `disconnect` is
        what the protocol's server raises when the client has gone. It passes through, as a task's
        cancellation does, and both count as `cancelled`. Any other exception that is not a
        RequestError is logged and becomes the error `internal`.
        """
        timeline, result, limits = Timeline(self._id), RequestResult(), self._settings.limits
        key = bearer_token(headers.get("authorization", ""))
        tenant = key if self._settings.cache_per_key else ""
        deadline = asyncio.timeout(limits.request_seconds)
        try:
            if not self._admits_requests():
                raise errors.draining()
            with self._admission.enter() as ticket, contextlib.ExitStack() as held:
                call = ClientCall(ticket, timeline, result, tenant, lambda: self.model, held)
                async with deadline:
                    yield call
                if call.delivered:
                    result.outcome = "ok"
        except errors.RequestError as error:
            result.outcome = error.code
            raise
        except disconnect:
            raise
        except Exception as error:
            if isinstance(error, TimeoutError) and deadline.expired():
                result.outcome = "timeout"
                raise errors.past_deadline(limits.request_seconds) from None
            result.outcome = "internal"
            raise errors.unexpected(error, timeline.request_id) from None
        finally:
            self.request_log.record(timeline, result, headers)

    async def close(self) -> None:
        for model in (self.model, *self._old_models):
            await model.close()
        await asyncio.to_thread(self.request_log.close)
