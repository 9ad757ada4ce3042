"""What a gateway does for its clients, whichever protocol they speak."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import EcConnector
from triptych.protos.v1.admin_pb2 import ClusterStatus, ModelStatus, ReplicaStatus
from triptych.services.config.settings import Settings
from triptych.services.config.topology import TOP_LEVEL, PoolState, Role, Size, model_of
from triptych.services.gateway.call import ClientCall
from triptych.services.gateway.catalog import ModelCatalog
from triptych.services.gateway.model_slot import ModelSlot
from triptych.services.gateway.observability.attainment import judge
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.observability.request_log import RequestLog
from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.request import errors
from triptych.services.gateway.request.admission import AdmissionControl
from triptych.services.gateway.request.result import RequestResult
from triptych.services.gateway.served_model import ServedModel
from triptych.services.runtime.directory import ClusterDirectory, WantedModel
from triptych.services.runtime.keys import Keys
from triptych.services.runtime.load import Load

# A request that arrives this soon into a drain was sent before its client could know.
LATE_ARRIVAL_SECONDS = 1.0


class Gateway:
    """Admits clients' calls, and holds the served models, the metrics and the request log."""

    def __init__(
        self,
        settings: Settings,
        ec: EcConnector,
        directory: ClusterDirectory,
        channel_config: ChannelConfig,
        own_status: Callable[[], ReplicaStatus],
    ) -> None:
        def make_slot(key: str, wanted: WantedModel) -> ModelSlot:
            metrics = self._metrics if key == TOP_LEVEL else Metrics()
            return ModelSlot(key, wanted, ec, directory, channel_config, metrics)

        self._settings, self._directory, self._own_status = settings, directory, own_status
        self._id, self.keys = own_status().id, Keys.from_environment()
        self._drain_began: float | None = None
        self._calls, self._has_been_ready = 0, False
        # Among several models, a call counts here until its body has said which one it is for.
        self._intake, self._metrics = AdmissionControl(settings.limits), Metrics()
        self.request_log = RequestLog(settings)
        wanted = directory.models or {TOP_LEVEL: WantedModel(settings)}
        self.models = ModelCatalog(wanted, make_slot)

    @property
    def model(self) -> ServedModel:
        """The first model."""
        return self.models.first.serving()

    def start(self) -> None:
        for model in self._versions():
            model.start()

    def _versions(self) -> list[ServedModel]:
        return [model for slot in self.models.all_slots() for model in slot.versions]

    def metrics(self) -> dict[str, Metrics]:
        """By the models' keys. A request that reached no model counts with the top level's."""
        return {TOP_LEVEL: self._metrics} | {k: s.metrics for k, s in self.models.slots.items()}

    def load(self) -> Load:
        models, slots = self._versions(), self.models.all_slots()
        return Load(
            requests_running=sum(model.requests for model in models),
            buffered_bytes=self._intake.bytes + sum(slot.admission.bytes for slot in slots),
            ready=self.ready(),
            old_requests=sum(model.requests for slot in slots for model in list(slot.old)),
            units_pending=sum(len(model.coordinator) for model in models),
            units_queued=sum(model.coordinator.dispatcher.units for model in models),
        )

    def begin_drain(self) -> None:
        self._drain_began = time.monotonic()

    def busy(self) -> bool:
        awaits_late_arrivals = self._drain_began is not None and self._admits_requests()
        return awaits_late_arrivals or self._calls > 0

    def _admits_requests(self) -> bool:
        return not self._drain_began or time.monotonic() - self._drain_began < LATE_ARRIVAL_SECONDS

    def ready(self, slot: ModelSlot | None = None) -> bool:
        """Whether this model, or else any, has its pools ready, and no drain has begun. So one
        model's failure takes no gateway out of a load balancer."""
        slots = [slot] if slot else self.models.slots.values()
        ready = any(each.ready() for each in slots) and not self._drain_began
        self._has_been_ready |= ready
        return ready

    def accepting(self) -> bool:
        """Like `ready`, but stays true while a replica is replaced, since requests wait for it."""
        return (self.ready() or self._has_been_ready) and not self._drain_began

    def known_status(self) -> ClusterStatus:
        """Returns the cluster's status as of the last polls, with no call to any replica."""
        directory, own = self._directory, self._own_status()
        current = filter(None, (slot.current for slot in self.models.slots.values()))
        known = [*(p.status for model in current for p in model.peers.all()), *directory.others]
        replicas = {r.id or r.address: r for r in [*known, own]}
        order = {role.value: index for index, role in enumerate(Role)}
        ordered = sorted(
            replicas.values(), key=lambda r: (model_of(r.pool), order.get(r.role, len(order)), r.id)
        )
        elsewhere = [model for r in ordered if r is not own for model in r.models]
        models = [self._whole_status(s.status(), elsewhere) for s in self.models.slots.values()]
        return ClusterStatus(
            model=models[0].name,
            tier=models[0].tier,
            ready=all(model.ready for model in models) and not self._drain_began,
            replicas=ordered,
            pools=directory.pools,
            models=models,
            changes=directory.changes,
        )

    def _whole_status(self, model: ModelStatus, elsewhere: list[ModelStatus]) -> ModelStatus:
        """Adds what other gateways and the supervisor know of a model."""
        for other in elsewhere:
            if other.key == model.key and model.HasField("slo"):
                model.slo.requests += other.slo.requests
                model.slo.met += other.slo.met
        for pool in self._directory.pools:
            is_own = model_of(pool.name) == model.key and Role(pool.role).runs_model
            if is_own and pool.state == PoolState.FAILED:
                model.message = model.message or f"the {pool.name} pool {pool.message}"
        return model

    async def status(self) -> ClusterStatus:
        models = filter(None, (slot.current for slot in self.models.slots.values()))
        await asyncio.gather(*(m.peers.poll(peer) for m in models for peer in m.peers.all()))
        return self.known_status()

    async def scale(self, pool: str, size: Size, source: str = "") -> None:
        """Pins a pool's size. The pool `source` is pinned to give or take the difference."""
        if not self._directory.scale:
            raise errors.invalid("pool", "only a cluster on Ray can change its size")
        sizes, targets = {pool: size}, {p.name: p.target for p in self._directory.pools}
        if source:
            if source == pool or not isinstance(size, int):
                raise errors.invalid("source", "needs a number of replicas, for another pool")
            sizes[source] = targets.get(source, 0) + targets.get(pool, 0) - size
        try:
            await asyncio.to_thread(self._directory.scale, sizes)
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
        tenant = self.keys.tenant(headers.get("authorization", ""), self._settings.cache_per_key)
        deadline = asyncio.timeout(limits.request_seconds)
        call, lone = None, self.models.first if len(self.models.slots) == 1 else None
        self._calls += 1
        try:
            if not self._admits_requests():
                raise errors.draining()
            admission = lone.admission if lone else self._intake
            with admission.enter() as ticket, contextlib.ExitStack() as held:
                call = ClientCall(ticket, timeline, result, tenant, self.models, held)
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
            self._calls -= 1
            self._record(timeline, result, headers, (call and call.slot) or lone)

    def _record(
        self,
        timeline: Timeline,
        result: RequestResult,
        headers: Mapping[str, str],
        slot: ModelSlot | None,
    ) -> None:
        result.ended = True
        if slot and slot.settings.slo:
            result.verdict = judge(result, timeline.arrived, slot.settings.slo)
            if result.verdict:
                slot.recent.add_verdict(result.verdict)
                slot.metrics.slo_requests.labels(result.verdict).inc()
        metrics, key = (slot.metrics, slot.key) if slot else (self._metrics, TOP_LEVEL)
        self.request_log.record(timeline, result, headers, metrics, key)

    async def close(self) -> None:
        for slot in self.models.all_slots():
            await slot.close()
        await asyncio.to_thread(self.request_log.close)
