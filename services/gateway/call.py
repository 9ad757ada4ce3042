"""A client's call: the one place where it begins, meets its model and its task, and ends."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from triptych.services.config.settings import Settings
from triptych.services.gateway.catalog.catalog import ModelCatalog
from triptych.services.gateway.catalog.slot import ModelSlot
from triptych.services.gateway.catalog.version import ModelVersion
from triptych.services.gateway.catalog.view import ModelView
from triptych.services.gateway.observability.attainment import judge
from triptych.services.gateway.observability.request_log import RequestLog
from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.request import errors
from triptych.services.gateway.request.admission import AdmissionControl, AdmissionTicket
from triptych.services.gateway.request.result import RequestResult
from triptych.services.gateway.request.shared_limit import Claimant
from triptych.services.gateway.routing.arbiter import QuotaArbiter
from triptych.services.gateway.tasks.registry import Request, Result, TaskEntry
from triptych.services.gateway.tenants.quota import TenantQuota
from triptych.services.gateway.tenants.registry import TenantRegistry
from triptych.services.gateway.tenants.tenant import NO_LIMITS, Tenant
from triptych.services.runtime.fairness import Share
from triptych.services.runtime.identity import MmHasher, cache_salt

# A request that arrives this soon into a drain was sent before its client could know.
LATE_ARRIVAL_SECONDS = 1.0
MAX_SALT_LENGTH = 256


@dataclass
class Call:
    """An admitted call, which runs one task whichever protocol it came by."""

    models: ModelView  # Those that its tenant may use.
    tenant: Tenant
    quota: TenantQuota | None  # A tenant without limits has none.
    timeline: Timeline
    slot: ModelSlot | None  # The model that the call counts against, once that is known.
    result: RequestResult = field(default_factory=RequestResult)
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # Until it ends.
    ticket: AdmissionTicket = field(init=False)
    version: ModelVersion = field(init=False)  # This is set by `run`.

    async def run(self, task: TaskEntry[Any, Request, Result], request: Request) -> Result:
        """Runs a task on the current version of the request's model, which stays open until the
        call ends. So does a result that streams. Raises RequestError."""
        self.slot = await self.models.find(request.model, task.needs)
        self.version = self.held.enter_context(self.slot.serving().in_use())
        adapter = await self.version.find_adapter(request.model)
        handler = self.version.handler(task)
        if len(request.cache_salt) > MAX_SALT_LENGTH:
            raise errors.invalid("cache_salt", f"must be at most {MAX_SALT_LENGTH} characters")
        self.result.choices = task.choices(request)
        self.slot.recent.add(self.timeline.arrived, self.result)
        self.ticket.move_to(self.slot.admission)
        share = self._share(request.priority)
        self.ticket.start(share.priority, self.result.choices)
        if self.quota:
            await self.quota.admit(self.result, self.held)
            self.result.reply_headers.update(self.quota.headers())
        salt = cache_salt(self.tenant.cache_scope, request.cache_salt)
        ctx = RequestContext(
            ticket=self.ticket,
            timeline=self.timeline,
            result=self.result,
            held=self.held,
            share=share,
            adapter=adapter,
            mm_hasher=MmHasher(self.version.identity, salt, adapter.digest_of("encoder")),
        )
        return await task.run(handler, request, ctx)

    def _share(self, priority: int) -> Share:
        return Share(
            tenant=self.tenant.name,
            weight=self.tenant.weight,
            priority=max(priority, self.tenant.best_priority),
            request_id=self.timeline.unique_id,
        )


class Calls:
    """Admits a gateway's calls until it drains, and records how each one ends."""

    def __init__(
        self, settings: Settings, models: ModelCatalog, log: RequestLog, gateway_id: str
    ) -> None:
        self.settings = settings
        self.models = models
        self._log = log
        self.gateway_id = gateway_id
        self.tenants = TenantRegistry(settings)
        arbiter = QuotaArbiter(models.peers)
        self.quotas = {
            name: TenantQuota(tenant, gateway_id, arbiter)
            for name, tenant in self.tenants.named.items()
            if tenant.limits != NO_LIMITS
        }
        # Among several models, a call counts here until its body has said which one it is for.
        # Its limits are the gateway's own, and may change while the gateway runs.
        self.intake = AdmissionControl(settings.limits)
        self._open_calls = 0
        self._admits_until = math.inf

    @contextlib.asynccontextmanager
    async def begin(
        self,
        headers: Mapping[str, str],
        disconnect: tuple[type[Exception], ...] = (),
        timeline: Timeline | None = None,
    ) -> AsyncIterator[Call]:
        """Admits a call. It is `ok` if the block ends normally, and is recorded however it ends.

        `headers` may hold the caller's key and trace. Leaving the block stops the call's work in
        every stage. `disconnect` is what the protocol raises when the client has gone. It passes
        through, as a task's cancellation does, and both count as `cancelled`. Any other exception
        that is not a RequestError is logged and becomes the error `internal`.
        """
        tenant = self.tenants.identify(headers.get("authorization", ""))
        models = self.models.view(tenant.models)
        call = Call(
            models=models,
            tenant=tenant,
            quota=self.quotas.get(tenant.name),
            timeline=timeline or Timeline(self.gateway_id),
            slot=models.first if len(models.slots) == 1 else None,
        )
        call.result.tenant = tenant.name
        deadline = asyncio.timeout(self.settings.limits.request_seconds)
        self._open_calls += 1
        try:
            if time.monotonic() >= self._admits_until:
                raise errors.draining()
            if call.quota:
                call.quota.check()
            admission = call.slot.admission if call.slot else self.intake
            with admission.enter(Claimant(tenant.name, tenant.fraction)) as call.ticket, call.held:
                async with deadline:
                    yield call
                call.result.outcome = "ok"
        except disconnect:
            raise
        except Exception as error:
            failure = self._as_request_error(error, call, deadline)
            call.result.fail(failure)
            raise failure from None
        finally:
            self._open_calls -= 1
            self._record(call, headers)

    def _as_request_error(
        self, error: Exception, call: Call, deadline: asyncio.Timeout
    ) -> errors.RequestError:
        if isinstance(error, errors.RequestError):
            return error
        if isinstance(error, TimeoutError) and deadline.expired():
            return errors.past_deadline(self.settings.limits.request_seconds)
        return errors.unexpected(error, call.timeline.request_id)

    def _record(self, call: Call, headers: Mapping[str, str]) -> None:
        call.result.ended = True
        slot = call.slot
        if slot and slot.settings.slo:
            call.result.verdict = judge(call.result, call.timeline.arrived, slot.settings.slo)
            if call.result.verdict:
                slot.recent.add_verdict(call.result.verdict)
                slot.metrics.slo_requests.labels(call.result.verdict).inc()
        self._log.record(
            call.timeline,
            call.result,
            headers,
            metrics=slot.metrics if slot else self.models.unlabelled_metrics,
            model_key=slot.key if slot else "",
        )

    def begin_drain(self) -> None:
        self._admits_until = time.monotonic() + LATE_ARRIVAL_SECONDS

    @property
    def draining(self) -> bool:
        return self._admits_until < math.inf

    def busy(self) -> bool:
        """Whether a call is open, or a drain still awaits late arrivals."""
        return self._open_calls > 0 or (self.draining and time.monotonic() < self._admits_until)
