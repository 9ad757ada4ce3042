"""Runs steady traffic through a simulated cluster, and reports what its clients would see."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from triptych.services.config.settings import Slo
from triptych.services.config.topology import Role
from triptych.services.planning.layout import Layout
from triptych.services.planning.simulation.cluster import SimulatedCluster, SimulatedRequest
from triptych.services.planning.traffic import Traffic

# The fewest requests that are scored. A request's cost to simulate grows with its tokens, so past
# a total of those, the second number is enough.
REQUESTS = 400
LONG_REQUESTS = 150
MOST_TOKENS = 500_000
# Before those, the pools fill for this many lifetimes of a request. Scoring lasts at least twice
# as long.
WARM_UP = 1.2
# If that would take over this many times the requests to score, only a share of each pool's
# replicas is simulated, with that share of the requests. So a run's time does not grow with the
# cluster.
MOST_EXCESS = 2
# A request's units spread over all encoders, so fewer of them mean a longer wait at the same load.
# A share keeps enough to encode one request in this part of the SLO, but no more than so many.
ENCODING_PART = 1 / 40
MOST_ENCODERS = 80


@dataclass(frozen=True)
class Prediction:
    rate: float
    attainment: float
    ttft: tuple[float, float]  # The median and the 90th percentile, in seconds.
    token: tuple[float, float]
    misses: Counter[Role]  # By the pool that is to blame.

    @property
    def goodput(self) -> float:
        return self.rate * self.attainment

    @property
    def percent(self) -> int:
        """The attainment as a plan's table shows it. Smaller differences are noise."""
        return round(100 * self.attainment)


def predict(layout: Layout, traffic: Traffic, slo: Slo, effort: float = 1) -> Prediction:
    """`effort` multiplies the number of requests."""
    tokens = fmean(shape.prompt_tokens + shape.answer_tokens for shape in traffic.shapes)
    requests = effort * max(LONG_REQUESTS, min(REQUESTS, MOST_TOKENS / tokens))
    lifetime = _lifetime(layout, traffic, slo)
    share = min(1, MOST_EXCESS * requests / (traffic.rate * 4 * WARM_UP * lifetime))
    least = {layout.encodes: _least_encoders(layout, traffic, slo)}
    sizes = {
        role: min(size, max(least.get(role, 1), math.ceil(size * share)))
        for role, size in layout.sizes.items()
    }
    shares = {role: sizes[role] / size for role, size in layout.sizes.items()}
    widest = max(shares.values())
    narrowest = min(shares.values())

    cluster = SimulatedCluster(replace(layout, sizes=sizes))
    rng = random.Random(0)
    # Far beyond a pool's capacity, more requests would only say the same more slowly.
    seconds_each = 1 / (traffic.rate * narrowest)
    begin = min(WARM_UP * lifetime, 2 * requests * seconds_each)
    end = begin + max(2 * begin, requests * seconds_each)
    scored = list[SimulatedRequest]()
    for time, shape in replace(traffic, rate=traffic.rate * widest).arrivals():
        cluster.clock.run_until(time)
        # The load goes on while the last scored requests run.
        if time > end + begin:
            break
        draw = rng.random() * widest
        request = cluster.submit(shape, [role for role, share in shares.items() if draw >= share])
        if begin <= time < end and not request.skips:
            scored.append(request)
    cluster.clock.run_until(time + 10 * lifetime)
    return score(scored, layout, traffic.rate, slo)


def _least_encoders(layout: Layout, traffic: Traffic, slo: Slo) -> int:
    if not (encoder := layout.nodes[layout.encodes].encoder):
        return 1
    costs = encoder.costs
    shapes = traffic.shapes
    work = max(s.new_units * costs.unit_seconds(s.unit_rows or costs.typical_rows) for s in shapes)
    return min(MOST_ENCODERS, math.ceil(work / (ENCODING_PART * slo.ttft)))


def _lifetime(layout: Layout, traffic: Traffic, slo: Slo) -> float:
    """A guess at how long a request lasts on a busy cluster."""
    costs = layout.nodes[layout.decodes].lm.costs
    batch = min(64, costs.max_sequences)
    token = min(slo.token, float(costs.seconds(batch, batch, 0, 0)))
    answer = fmean(shape.answer_tokens for shape in traffic.shapes)
    return min(slo.ttft, 60) + answer * token


def latencies(request: SimulatedRequest) -> tuple[float, float]:
    """Its time to the first token, and for each later one. Infinite if it has not come so far."""
    first = request.first_token_at
    later = max(1, request.shape.answer_tokens - 1)
    token = (request.ended_at - first) / later if request.ended_at else math.inf
    return (first - request.arrived if first else math.inf), token


def score(
    requests: Sequence[SimulatedRequest], layout: Layout, rate: float, slo: Slo
) -> Prediction:
    times = list(map(latencies, requests))
    misses = Counter[Role]()
    for request, (ttft, token) in zip(requests, times, strict=True):
        if ttft > slo.ttft or ttft == math.inf:
            misses[_late_stage(request, layout, ttft)] += 1
        elif token > slo.token or token == math.inf:
            misses[layout.decodes] += 1
    ttfts, tokens = (
        (float(median), float(tail))
        for median, tail in np.percentile(times, (50, 90), axis=0, method="nearest").T
    )
    return Prediction(rate, 1 - misses.total() / len(requests), ttfts, tokens, misses)


def _late_stage(request: SimulatedRequest, layout: Layout, ttft: float) -> Role:
    """The pool that has added most to a first token's time, beyond what it takes when idle."""
    if request.is_local:
        return Role.DECODE
    if not (encoder := layout.nodes[layout.encodes].encoder) or not request.is_encoded:
        return layout.prefills
    if not all(request.is_encoded.values()):
        return layout.encodes
    shape = request.shape
    encoding = request.encoded_at - request.arrived
    unit = encoder.costs.unit_seconds(shape.unit_rows or encoder.costs.typical_rows)
    new = shape.prompt_tokens - shape.cached_tokens
    lm = layout.nodes[layout.prefills].lm
    prefill = lm.costs.prefill_seconds(new, shape.cached_tokens)
    return layout.encodes if encoding - unit >= ttft - encoding - prefill else layout.prefills
