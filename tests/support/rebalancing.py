"""The supervisor's own sizing, on a simulated cluster whose traffic changes its shape."""

import itertools
import math
from functools import partial
from typing import NamedTuple

from triptych.protos.v1.admin_pb2 import ReplicaLoad
from triptych.services.cluster.sizing.autoscaler import Autoscaler
from triptych.services.cluster.sizing.changes import SizeChanges
from triptych.services.cluster.sizing.observation import Observation, ObservedPool
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Pool, Role, Topology
from triptych.services.planning.layout import Layout
from triptych.services.planning.simulation.cluster import SimulatedCluster
from triptych.services.planning.simulation.prediction import latencies
from triptych.services.runtime.measurements import (
    RECORD_SECONDS,
    RECORDS,
    Measurements,
    RequestRecord,
    Verdict,
)
from triptych.services.runtime.step_times import StepSample

ROLES = (Role.ENCODER, Role.PREFILL, Role.DECODE)
TICK_SECONDS = 4
LOCAL_PREFILL_TOKENS = Settings.model_fields["local_prefill_tokens"].default
PATIENCE_SECONDS = 300  # How long the last requests get to end.
# A fixed split with so many is minutes behind, and falling further. Simulating on would be slow.
HOPELESS_CALLS = 300


class SizingConfig(NamedTuple):
    slo: object
    devices: int | None
    pools: dict


def config_for(slo, devices=None, most=64):
    return SizingConfig(slo, devices, {role: Pool(role=role, max_replicas=most) for role in ROLES})


def cluster_of(profile, sizes):
    layout = Layout(
        Topology.E_P_D, dict.fromkeys(ROLES, profile), dict(zip(ROLES, sizes, strict=True))
    )
    return SimulatedCluster(layout)


def arrivals(phases, seconds):
    """Each phase has the same requests, whichever cluster gets them and whenever it starts."""
    for index, traffic in enumerate(phases):
        own = itertools.takewhile(lambda arrival: arrival[0] < seconds, traffic.arrivals())
        yield from ((index * seconds + time, shape) for time, shape in own)


def verdict(request, slo):
    ttft, token = latencies(request)
    return Verdict.TTFT if ttft > slo.ttft else Verdict.TOKEN if token > slo.token else Verdict.MET


def run(cluster, phases, seconds, slo, requests, most_calls=math.inf):
    """Returns the goodput. Past `most_calls` open calls, all later requests count as misses."""
    for time, shape in arrivals(phases, seconds):
        cluster.clock.run_until(time)
        if len(cluster.calls) > most_calls:
            break
        requests.append(cluster.submit(shape))
    else:
        cluster.clock.run_until(len(phases) * seconds + PATIENCE_SECONDS)
    return sum(verdict(r, slo) is Verdict.MET for r in requests) / (len(phases) * seconds)


def fixed_goodput(profile, sizes, phases, seconds, slo):
    """Each phase starts with empty queues, which favours a split that one of them overloads."""
    return sum(
        run(cluster_of(profile, sizes), [p], seconds, slo, [], HOPELESS_CALLS) for p in phases
    ) / len(phases)


def splits(devices):
    pairs = itertools.combinations(range(1, devices), 2)
    return [(first, second - first, devices - second) for first, second in pairs]


class Supervised:
    """Prefill and decode swap at once. Any other replica starts only once the one that it replaces
    has finished its work, and then takes `start_seconds`. It knows what gateways would tell it."""

    def __init__(self, profile, config, sizes, start_seconds=30, steps_of=None):
        """`steps_of` is the profile that the replicas report, if not the one that they run at."""
        self.cluster, self._config = cluster_of(profile, sizes), config
        self._autoscaler = Autoscaler(SizeChanges())
        self._start_seconds = start_seconds
        self._starting, self._leaving = dict.fromkeys(ROLES, 0), []
        self.requests, self.history = [], []  # The latter has the sizes at each tick.
        lm, encoder = (steps_of or profile).lm, (steps_of or profile).encoder
        limits = lm.kv_blocks, lm.max_sequences, lm.prefill_tokens, lm.prefill_tokens_beside_decodes
        steps = Measurements([StepSample(*step) for step in lm.steps], limits)
        units = Measurements(encoder_steps=[StepSample(*step) for step in encoder.steps])
        self._measured = {"encoder": [units], "prefill": [steps], "decode": []}
        self.cluster.clock.after(TICK_SECONDS, self._tick)

    def run(self, phases, seconds):
        goodput = run(self.cluster, phases, seconds, self._config.slo, self.requests)
        del self.history[int(len(phases) * seconds / TICK_SECONDS) :]
        return goodput

    def _record(self, request):
        shape, begun, ended = request.shape, bool(request.first_token_at), bool(request.ended_at)
        so_far = max([int(begun), *(call.sequence.num_generated_tokens for call in request.calls)])
        return RequestRecord(
            self.cluster.clock.now - request.arrived,
            shape.prompt_tokens,
            0,
            shape.new_units,
            sum(request.is_encoded.values()),
            shape.new_units * shape.unit_rows,
            shape.answer_tokens if ended else so_far,
            4096,  # As from a client that sets no limit.
            ended,
            verdict(request, self._config.slo) if ended else None,
        )

    def _observe(self, role):
        replicas = self.cluster.pools[role]
        loads = {str(index): ReplicaLoad() for index in range(len(replicas))}
        if role is not Role.ENCODER:
            for load, replica in zip(loads.values(), replicas, strict=True):
                load.lm.prefill_tokens_queued = replica.scheduler.queued_tokens
        pool = self._config.pools[role]
        return ObservedPool(pool, loads, len(replicas), measurements=self._measured[role])

    def _tick(self):
        cluster, now = self.cluster, self.cluster.clock.now
        units = len(cluster.waiting_units) + sum(e.units for e in cluster.pools[Role.ENCODER])
        recent = (r for r in self.requests[-RECORDS:] if r.arrived > now - RECORD_SECONDS)
        observed = Observation(
            now,
            {role: self._observe(role) for role in ROLES},
            devices=self._config.devices,
            slo=self._config.slo,
            local_prefill_tokens=LOCAL_PREFILL_TOKENS,
            units_queued=units,
            requests=[list(map(self._record, recent))],
        )
        sizes = self._autoscaler.sizes(observed)
        self.history.append(tuple(sizes[role] for role in ROLES))
        self._resize(sizes)
        cluster.clock.after(TICK_SECONDS, self._tick)

    def _resize(self, sizes):
        pools = self.cluster.pools

        def spare(role):
            return len(pools[role]) + self._starting[role] - sizes[role]

        def take(role):
            pools[role].remove(idlest := min(pools[role], key=lambda r: r.streams + r.units))
            return idlest

        for source, target in itertools.permutations((Role.PREFILL, Role.DECODE)):
            while len(pools[source]) > sizes[source] and spare(target) < 0:
                pools[target].append(take(source))
        for role in ROLES:
            while len(pools[role]) > sizes[role]:
                self._leaving.append(take(role))
        self._leaving = [replica for replica in self._leaving if replica.streams or replica.units]
        for role in ROLES:
            while spare(role) < 0 and self._has_room():
                self._starting[role] += 1
                self.cluster.clock.after(self._start_seconds, partial(self._started, role))

    def _has_room(self):
        held = sum(len(self.cluster.pools[role]) + self._starting[role] for role in ROLES)
        return held + len(self._leaving) < (self._config.devices or 1000)

    def _started(self, role):
        self._starting[role] -= 1
        self.cluster.add_replica(role)
