"""A client's call: the one place where it begins, meets its model and its task, and ends."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from triptych.runners.interface.task import Task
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
class RowTurn:
    """A job's leave to run one row, which `Calls.begin_row` uses up."""

    tenant: Tenant
    slot: ModelSlot
    result: RequestResult = field(default_factory=RequestResult)
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def release(self) -> None:
        """Gives the turn back. This does nothing once its call has ended."""
        self.held.close()


@dataclass
class Call:
    """An admitted call, which runs one task whichever protocol it came by."""

    models: ModelView  # Those that its tenant may use.
    tenant: Tenant
    quota: TenantQuota | None  # A tenant without limits has none.
    background_quota: TenantQuota | None
    deadline: asyncio.Timeout
    timeline: Timeline
    slot: ModelSlot | None  # The model that the call counts against, once that is known.
    result: RequestResult = field(default_factory=RequestResult)
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # Until it ends.
    has_turn: bool = False  # Whether it is a job's row, which has passed the background gate.
    ticket: AdmissionTicket = field(init=False)
    version: ModelVersion = field(init=False)  # This is set by `run`.

    async def run(self, task: TaskEntry[Any, Request, Result], request: Request) -> Result:
        """Runs a task on the current version of the request's model, which stays open until the
        call ends. So does a result that streams. Raises RequestError."""
        self.slot = await self.models.find(request.model, task.needs)
        self.result.background = self.has_turn or request.background
        share = self._share(request.priority)
        if self.result.background:
            await self._enter_background(self.slot, share)
        self.version = self.held.enter_context(self.slot.serving().in_use())
        adapter = await self.version.find_adapter(request.model)
        if task.otherwise and task.otherwise.needs in self.version.info().tasks:
            task = task.otherwise
        handler = self.version.handler(task)
        if len(request.cache_salt) > MAX_SALT_LENGTH:
            raise errors.invalid("cache_salt", f"must be at most {MAX_SALT_LENGTH} characters")
        self.result.choices = task.choices(request)
        if not share.background:
            await self._enter_live(self.slot, share)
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

    async def _enter_live(self, slot: ModelSlot, share: Share) -> None:
        slot.recent.add(self.timeline.arrived, self.result)
        self.ticket.move_to(slot.admission)
        self.ticket.start(share.priority, self.result.choices)
        if self.quota:
            await self.quota.admit(self.result, self.held)
            self.result.reply_headers.update(self.quota.headers())

    async def _enter_background(self, slot: ModelSlot, share: Share) -> None:
        """Live traffic may hold the call up for any time, so it has no deadline."""
        self.deadline.reschedule(None)
        gate = slot.background
        if not self.has_turn:
            self.ticket.move_to(gate.queued)
            if self.background_quota:
                await self.background_quota.wait_for_room(self.result, self.held)
            # At the gate, all of a tenant's remote calls together count as one job.
            await gate.enter(replace(share, request_id=""), self.ticket.bytes, self.held)
        self.ticket.move_to(gate.admission)

    def _share(self, priority: int) -> Share:
        return Share(
            tenant=self.tenant.name,
            weight=self.tenant.weight,
            priority=max(priority, self.tenant.best_priority),
            request_id=self.timeline.unique_id,
            background=self.result.background,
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
        # Background work has the same limits, counted apart, so that it uses up no live call's.
        self.background_quotas = {
            name: TenantQuota(replace(tenant, name=f"{name} (background)"), gateway_id, arbiter)
            for name, tenant in self.tenants.named.items()
            if name in self.quotas
        }
        # Among several models, a call counts here until its body has said which one it is for.
        # Its limits are the gateway's own, and may change while the gateway runs.
        self.intake = AdmissionControl(settings.limits)
        self._open_calls = 0
        self._admits_until = math.inf

    def begin(
        self,
        headers: Mapping[str, str],
        disconnect: tuple[type[Exception], ...] = (),
        timeline: Timeline | None = None,
    ) -> contextlib.AbstractAsyncContextManager[Call]:
        """Admits a call. It is `ok` if the block ends normally, and is recorded however it ends.

        `headers` may hold the caller's key and trace. Leaving the block stops the call's work in
        every stage. `disconnect` is what the protocol raises when the client has gone. It passes
        through, as a task's cancellation does, and both count as `cancelled`. Any other exception
        that is not a RequestError is logged and becomes the error `internal`.
        """
        tenant = self.tenants.identify(headers.get("authorization", ""))
        return self._open(self._new_call(tenant, timeline), headers, disconnect)

    async def wait_for_turn(
        self, tenant_name: str, model: str, task: Task | None, *, job_id: str, size: int
    ) -> RowTurn:
        """Waits until a job may start a row of `size` bytes. The caller must `release` the turn.

        Raises RequestError if the tenant does not exist, or has no such model.
        """
        tenant = self.tenants.owner_of_job(tenant_name, job_id)
        turn = RowTurn(tenant, await self.models.view(tenant.models).find(model, task))
        share = Share(tenant.name, tenant.weight, request_id=job_id, background=True)
        quota = self.background_quotas.get(tenant.name)
        with contextlib.ExitStack() as held:
            if quota:
                await quota.wait_for_room(turn.result, held)
            await turn.slot.background.enter(share, size, held)
            turn.held = held.pop_all()
        return turn

    @contextlib.asynccontextmanager
    async def begin_row(self, turn: RowTurn) -> AsyncIterator[Call]:
        """Like `begin`, for a job's row, which is background work whatever its request says."""
        call = self._new_call(turn.tenant, None)
        call.slot = turn.slot
        call.result = turn.result
        call.result.background = True
        call.has_turn = True
        with turn.held:
            async with self._open(call, {}, ()):
                yield call

    def _new_call(self, tenant: Tenant, timeline: Timeline | None) -> Call:
        models = self.models.view(tenant.models)
        return Call(
            models=models,
            tenant=tenant,
            quota=self.quotas.get(tenant.name),
            background_quota=self.background_quotas.get(tenant.name),
            deadline=asyncio.timeout(self.settings.limits.request_seconds),
            timeline=timeline or Timeline(self.gateway_id),
            slot=models.first if len(models.slots) == 1 else None,
        )

    @contextlib.asynccontextmanager
    async def _open(
        self, call: Call, headers: Mapping[str, str], disconnect: tuple[type[Exception], ...]
    ) -> AsyncIterator[Call]:
        tenant = call.tenant
        call.result.tenant = tenant.name
        self._open_calls += 1
        try:
            if time.monotonic() >= self._admits_until:
                raise errors.draining()
            admission = self._first_admission(call)
            with admission.enter(Claimant(tenant.name, tenant.fraction)) as call.ticket, call.held:
                async with call.deadline:
                    yield call
                call.result.outcome = "ok"
        except disconnect:
            raise
        except Exception as error:
            failure = self._as_request_error(error, call)
            call.result.fail(failure)
            raise failure from None
        finally:
            self._open_calls -= 1
            self._record(call, headers)

    def _first_admission(self, call: Call) -> AdmissionControl:
        """Returns the limits that a call counts against until its body is read. Raises
        RequestError."""
        if call.slot and call.has_turn:
            return call.slot.background.admission
        if call.quota:
            call.quota.check()
        return call.slot.admission if call.slot else self.intake

    def _as_request_error(self, error: Exception, call: Call) -> errors.RequestError:
        if isinstance(error, errors.RequestError):
            return error
        if isinstance(error, TimeoutError) and call.deadline.expired():
            return errors.past_deadline(self.settings.limits.request_seconds)
        return errors.unexpected(error, call.timeline.request_id)

    def _record(self, call: Call, headers: Mapping[str, str]) -> None:
        call.result.ended = True
        slot = call.slot
        if slot and slot.settings.slo and not call.result.background:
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
