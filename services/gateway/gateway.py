"""What a gateway does for its clients, whichever protocol they speak."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import STORE_URL, EcConnector
from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1.admin_pb2 import ClusterStatus, ReplicaStatus
from triptych.runners.execution.family import ModelFamily
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Role, Size, State
from triptych.services.gateway.call import ClientCall
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.observability.request_log import RequestLog
from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.request.admission import AdmissionControl
from triptych.services.gateway.request.errors import RequestError, internal, invalid, unavailable
from triptych.services.gateway.request.result import RequestResult
from triptych.services.gateway.served_model import ServedModel
from triptych.services.runtime.directory import ClusterDirectory
from triptych.services.runtime.keys import Keys, bearer_token
from triptych.services.runtime.load import Load
from triptych.services.runtime.logs import fields

log = logging.getLogger(__name__)

# A request that arrives this soon into a drain was sent before its client could know.
LATE_ARRIVAL_SECONDS = 1.0


class Gateway:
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
        self.history = RequestLog(settings, self.metrics)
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
        lingers = self._drain_began is not None and self._takes_late_arrivals()
        return lingers or self._admission.tickets > 0

    def _takes_late_arrivals(self) -> bool:
        return not self._drain_began or time.monotonic() - self._drain_began < LATE_ARRIVAL_SECONDS

    def ready(self) -> bool:
        peers, pools = self.model.peers, self._directory.pools
        counts = Counter(p.status.pool for p in peers.all() if p.status.state == State.READY)
        full = all(counts[p.name] >= p.minimum for p in pools if p.role != Role.GATEWAY)
        if self.model.has_encoder and not pools:  # Static peers.
            stages = (
                [Role.ENCODER, Role.STORE]
                if self._needs_store and self.model.has_lm
                else [Role.ENCODER]
            )
            full = all(map(peers.ready, stages))
        ready = (
            full
            and (bool(peers.prefill_candidates()) or not self.model.has_lm)
            and not self._drain_began
        )
        self._has_been_ready |= ready
        return ready

    def accepting(self) -> bool:
        """Unlike `ready`, this holds while a replica is replaced, since requests wait for it."""
        return (self.ready() or self._has_been_ready) and not self._drain_began

    def known_status(self) -> ClusterStatus:
        """As of the last polls."""
        known = [*(p.status for p in self.model.peers.all()), *self._directory.others]
        replicas = {r.id or r.address: r for r in [*known, self._own_status()]}
        order = {role.value: index for index, role in enumerate(Role)}
        return ClusterStatus(
            model=self.model.info().name,
            ready=self.ready(),
            replicas=sorted(replicas.values(), key=lambda r: (order.get(r.role, len(order)), r.id)),
            pools=self._directory.pools,
        )

    async def status(self) -> ClusterStatus:
        peers = self.model.peers
        await asyncio.gather(*map(peers.poll, peers.all()))
        return self.known_status()

    async def scale(self, pool: str, size: Size) -> None:
        if not self._directory.scale:
            raise invalid("pool", "only a cluster on Ray can change its size")
        try:
            await asyncio.to_thread(self._directory.scale, pool, size)
        except ValueError as error:
            raise RequestError(api.ErrorDetail.REASON_INVALID_REQUEST, str(error)) from None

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
        settings, timeline, result = self._settings, Timeline(self._id), RequestResult()
        limits, key = settings.limits, bearer_token(headers.get("authorization", ""))
        try:
            if not self._takes_late_arrivals():
                raise unavailable("this gateway is shutting down")
            with self._admission.enter() as ticket, contextlib.ExitStack() as held:
                tenant = key if settings.cache_per_key else ""
                call = ClientCall(
                    ticket,
                    timeline,
                    result,
                    tenant,
                    lambda: self.model,
                    held,
                    limits.client_seconds,
                )
                async with _within(limits.request_seconds):
                    yield call
                if call.delivered:
                    result.outcome = "ok"
        except RequestError as error:
            result.outcome = error.code
            raise
        except disconnect:
            raise
        except Exception:
            log.exception("A request failed.", extra=fields(request_id=timeline.request_id))
            result.outcome = "internal"
            raise internal(
                f"the gateway failed; its log has request {timeline.request_id}"
            ) from None
        finally:
            self.history.record(timeline, result, headers)

    async def close(self) -> None:
        for model in (self.model, *self._old_models):
            await model.close()
        await asyncio.to_thread(self.history.close)


@contextlib.asynccontextmanager
async def _within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        cause = f"the request took over {seconds:g} s (limits.request_seconds)"
        raise RequestError(api.ErrorDetail.REASON_TIMEOUT, cause) from None
