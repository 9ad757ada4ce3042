"""The replicas that each of a model's pools needs to keep its SLO, by the planner's cost model.

The model is fitted to the steps that the cluster's own replicas have timed. Where requests still
miss the SLO on pools that it calls large enough, its answers are scaled up.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from triptych.services.config.schema import ModelConfig
from triptych.services.config.settings import Slo
from triptych.services.config.topology import AUTO, LM_ROLES, Pool, Role, Size
from triptych.services.planning.costs import EncoderCosts, LmCosts
from triptych.services.planning.demand import Demand
from triptych.services.planning.observed import observed_traffic
from triptych.services.runtime.measurements import Measurements, RequestRecord, Verdict

BACKLOG_SECONDS = 60  # Pools get the room to work off their queues within this time.
# The correction moves once in so many seconds and requests: up by the first factor, or down by
# the second. It is bounded, since more replicas do not cure every miss.
CORRECTION_SECONDS, CORRECTION_REQUESTS = 30, 30
RAISE, LOWER, MOST_CORRECTION = 1.2, 0.97, 2.0

STAGES = {role: {role} for role in Role} | {Role.LM: {Role.PREFILL, Role.DECODE}}
CURED_BY = {Verdict.TTFT: {Role.ENCODER, Role.PREFILL}, Verdict.TOKEN: {Role.DECODE}}


class Need(NamedTuple):
    replicas: float
    reason: str


class Backlog(NamedTuple):
    """The work that is queued for a model."""

    units: float = 0
    prefill_tokens: float = 0


class SloNeeds:
    def __init__(self) -> None:
        # By pool. They are remembered while a pool is empty.
        self._lm: dict[str, LmCosts] = {}
        self._encoder: dict[str, EncoderCosts] = {}
        self._corrections = dict.fromkeys((Role.ENCODER, Role.PREFILL, Role.DECODE), 1.0)
        self._sufficed_since: float | None = None

    def needs(
        self,
        config: ModelConfig,
        wanted: Mapping[str, Size],
        ready: Mapping[str, int],
        measured: Mapping[str, Sequence[Measurements]],
        requests: Sequence[Sequence[RequestRecord]],
        backlog: Backlog,
        now: float,
    ) -> dict[str, Need]:
        """`wanted` has each pool's pin, or else its size. `requests` has each gateway's. A pool
        that has yet to time a step is left out, and so are all while no request has come."""
        assert config.slo
        pools = config.pools
        self._fit(pools, measured)
        names = [name for name in pools if name in self._lm or name in self._encoder]
        if not (traffic := observed_traffic(requests)):
            return {}
        has_decoders = any(pool.role is Role.DECODE for pool in pools.values())
        first_lm = (self._lm[n] for n in names if pools[n].role in (Role.PREFILL, Role.LM))
        demand = Demand(
            traffic.shapes,
            config.slo,
            next((self._encoder[name] for name in names if name in self._encoder), None),
            next(first_lm, None),
            config.local_prefill_tokens * has_decoders,
        )
        # Pools of a fixed size take their share of a stage first, and the rest go in order.
        left, needs = dict.fromkeys(self._corrections, 1.0), {}
        for name in sorted(names, key=lambda name: wanted[name] == AUTO):
            pool, size, stages = pools[name], wanted[name], STAGES[pools[name].role]
            whole = self._whole_need(name, pools, demand, traffic.rate, backlog)
            whole *= (correction := max(self._corrections[stage] for stage in stages))
            replicas = whole * max(left[stage] for stage in stages)
            for stage in stages:
                most = size if isinstance(size, int) else pool.bounds[1]
                left[stage] = max(0, left[stage] - most / max(whole, 1e-9))
            reason = f"{traffic.rate:.3g} requests a second need {replicas:.1f} to keep the SLO"
            corrected = f", with {correction - 1:.0%} added for misses" * (correction > 1.005)
            needs[name] = Need(replicas, reason + corrected)
        suffices = all(ready[name] >= need.replicas for name, need in needs.items())
        self._correct(config.slo, requests, suffices, now)
        return needs

    def _fit(
        self, pools: Mapping[str, Pool], measured: Mapping[str, Sequence[Measurements]]
    ) -> None:
        for name, pool in pools.items():
            # A decode pool alone would never learn what a long prefill costs, or the reverse.
            alike = [other for other in pools if other == name or pool.can_swap_with(pools[other])]
            reports = [report for other in alike for report in measured.get(other, ())]
            if steps := [step for report in reports for step in report.lm_steps]:
                self._lm[name] = LmCosts.fit(steps, *min(report.lm_limits for report in reports))
            if steps := [step for report in reports for step in report.encoder_steps]:
                self._encoder[name] = EncoderCosts.fit(steps, reports[0].batch_units)
            if pool.role in LM_ROLES and name not in self._lm:
                self._encoder.pop(name, None)

    def _whole_need(
        self, name: str, pools: Mapping[str, Pool], demand: Demand, rate: float, backlog: Backlog
    ) -> float:
        """The replicas that the pool would need with no other to share its stages."""
        role, encoder, queued = pools[name].role, self._encoder.get(name), 0.0
        if role is not Role.ENCODER and any(p.role is Role.ENCODER for p in pools.values()):
            encoder = None
        if encoder:
            queued = backlog.units * encoder.unit_seconds(encoder.typical_rows)
        if role is Role.ENCODER:
            assert encoder
            return demand.encoders(rate, encoder) + queued / BACKLOG_SECONDS
        costs = self._lm[name]
        if role is not Role.DECODE and backlog.prefill_tokens:
            chunk = costs.prefill_tokens
            queued += backlog.prefill_tokens / chunk * float(costs.prefill_seconds(chunk, 0))
        return demand.lm_replicas(rate, role, costs, encoder) + queued / BACKLOG_SECONDS

    def _correct(
        self, slo: Slo, requests: Sequence[Sequence[RequestRecord]], suffices: bool, now: float
    ) -> None:
        """Learns only from requests that came while the pools seemed large enough."""
        if not suffices or self._sufficed_since is None:
            self._sufficed_since = now if suffices else None
            return
        seconds = now - self._sufficed_since
        verdicts = Counter(
            r.verdict for own in requests for r in own if r.age < seconds and r.verdict
        )
        if seconds < CORRECTION_SECONDS or verdicts.total() < CORRECTION_REQUESTS:
            return
        self._sufficed_since = now
        for verdict, stages in CURED_BY.items():
            misses_too_often = verdicts[verdict] > (1 - slo.attainment) * verdicts.total()
            for stage in stages:
                moved = self._corrections[stage] * (RAISE if misses_too_often else LOWER)
                self._corrections[stage] = min(MOST_CORRECTION, max(1, moved))
