"""Estimates the replicas that each pool needs to keep its model's SLO, by the planner's formulas.

The cost model is fitted to the steps that the cluster's own replicas have timed. If requests still
miss the SLO on pools that seem large enough, the estimates are scaled up.
"""

from collections import Counter
from collections.abc import Mapping

from triptych.services.cluster.sizing.observation import Need, Observation, ObservedPool
from triptych.services.config.settings import Slo
from triptych.services.config.topology import AUTO, LM_ROLES, PoolId, Role
from triptych.services.planning.costs import EncoderCosts, LmCosts
from triptych.services.planning.demand import Demand
from triptych.services.planning.observed import observed_traffic
from triptych.services.runtime.measurements import Verdict

BACKLOG_SECONDS = 60  # Pools get the room to work off their queues within this time.
# A correction moves by one factor, at most once in so many seconds and requests.
CORRECTION_SECONDS = 30
CORRECTION_REQUESTS = 30
RAISE = 1.2
LOWER = 0.97
MOST_CORRECTION = 2.0  # More replicas do not cure every miss.

STAGES = {role: {role} for role in Role} | {Role.LM: {Role.PREFILL, Role.DECODE}}
CURED_BY = {Verdict.TTFT: {Role.ENCODER, Role.PREFILL}, Verdict.TOKEN: {Role.DECODE}}


class SloNeeds:
    def __init__(self) -> None:
        # Each pool's fitted costs. An empty pool keeps its last.
        self._lm: dict[PoolId, LmCosts] = {}
        self._encoder: dict[PoolId, EncoderCosts] = {}
        self._corrections = dict.fromkeys((Role.ENCODER, Role.PREFILL, Role.DECODE), 1.0)
        self._sufficed_since: float | None = None

    def estimate(self, observed: Observation, slo: Slo) -> dict[PoolId, Need]:
        """Leaves out a pool that has timed no step yet, and all pools while no request comes."""
        pools = observed.pools
        self._fit(pools)
        traffic = observed_traffic(observed.requests)
        if not traffic:
            return {}
        names = [name for name in pools if name in self._lm or name in self._encoder]
        prefills = (self._lm[n] for n in names if Role.PREFILL in STAGES[pools[n].config.role])
        demand = Demand(
            traffic.shapes,
            slo,
            encoder=next((self._encoder[name] for name in names if name in self._encoder), None),
            prefill=next(prefills, None),
            local_prefill_tokens=observed.local_prefill_tokens if _has(pools, Role.DECODE) else 0,
        )
        alone = {name: self._need_alone(name, observed, demand, traffic.rate) for name in names}
        needs = self._share_stages(pools, alone, traffic.rate)
        if all(len(pools[name].loads) >= need.replicas for name, need in needs.items()):
            self._correct(observed, slo)
        else:
            self._sufficed_since = None
        return needs

    def _fit(self, pools: Mapping[PoolId, ObservedPool]) -> None:
        for name, pool in pools.items():
            # A decode pool alone would never learn what a long prefill costs, or the reverse.
            alike = (p for p in pools.values() if p is pool or pool.config.can_swap_with(p.config))
            reports = [report for other in alike for report in other.measurements]
            if steps := [step for report in reports for step in report.lm_steps]:
                self._lm[name] = LmCosts.fit(steps, *min(report.lm_limits for report in reports))
            if steps := [step for report in reports for step in report.encoder_steps]:
                self._encoder[name] = EncoderCosts.fit(steps, reports[0].batch_units)
            if pool.config.role in LM_ROLES and name not in self._lm:
                self._encoder.pop(name, None)

    def _need_alone(
        self, name: PoolId, observed: Observation, demand: Demand, rate: float
    ) -> float:
        """The replicas that a pool would need if no other pool shared its stages."""
        role = observed.pools[name].config.role
        encodes = role is Role.ENCODER or not _has(observed.pools, Role.ENCODER)
        encoder = self._encoder.get(name) if encodes else None
        backlog = 0.0  # In seconds of one replica.
        if encoder:
            backlog += observed.units_queued * encoder.unit_seconds(encoder.typical_rows)
        if role is Role.ENCODER:
            return demand.encoders(rate, self._encoder[name]) + backlog / BACKLOG_SECONDS
        costs = self._lm[name]
        if role is not Role.DECODE:
            loads = (load for pool in observed.pools.values() for load in pool.loads.values())
            chunks = sum(load.lm.prefill_tokens_queued for load in loads) / costs.prefill_tokens
            backlog += chunks * float(costs.prefill_seconds(costs.prefill_tokens, 0))
        return demand.lm_replicas(rate, role, costs, encoder) + backlog / BACKLOG_SECONDS

    def _share_stages(
        self, pools: Mapping[PoolId, ObservedPool], alone: Mapping[PoolId, float], rate: float
    ) -> dict[PoolId, Need]:
        """Pools of a fixed size take their share of a stage's work first, and the rest in order."""
        needs = {}
        left = dict.fromkeys(self._corrections, 1.0)
        for name in sorted(alone, key=lambda name: pools[name].size == AUTO):
            stages = STAGES[pools[name].config.role]
            correction = max(self._corrections[stage] for stage in stages)
            whole = alone[name] * correction
            replicas = whole * max(left[stage] for stage in stages)
            for stage in stages:
                left[stage] = max(0, left[stage] - pools[name].bounds[1] / max(whole, 1e-9))
            reason = f"{rate:.3g} requests a second need {replicas:.1f} to keep the SLO"
            if correction > 1.005:
                reason += f", with {correction - 1:.0%} added for misses"
            needs[name] = Need(replicas, "slo", reason)
        return needs

    def _correct(self, observed: Observation, slo: Slo) -> None:
        """Moves the corrections, by the requests that came while the pools seemed large enough."""
        if self._sufficed_since is None:
            self._sufficed_since = observed.now
        seconds = observed.now - self._sufficed_since
        records = (record for own in observed.requests for record in own if record.age < seconds)
        verdicts = Counter(record.verdict for record in records if record.verdict)
        if seconds < CORRECTION_SECONDS or verdicts.total() < CORRECTION_REQUESTS:
            return
        self._sufficed_since = observed.now
        for verdict, stages in CURED_BY.items():
            misses_too_often = verdicts[verdict] > (1 - slo.attainment) * verdicts.total()
            for stage in stages:
                moved = self._corrections[stage] * (RAISE if misses_too_often else LOWER)
                self._corrections[stage] = min(MOST_CORRECTION, max(1, moved))


def _has(pools: Mapping[PoolId, ObservedPool], role: Role) -> bool:
    return any(pool.config.role is role for pool in pools.values())
