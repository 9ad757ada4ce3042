"""The gateway's time to route one request over 200 simulated replicas."""

import asyncio
import random
import statistics
import time

from support.simulation import UNITS, peer
from triptych.connectors.channels import ChannelConfig
from triptych.services.config.topology import Role
from triptych.services.gateway.routing.policy import TRANSFER_COST, assign_units, pick_lm
from triptych.services.gateway.routing.registry import PeerRegistry
from triptych.services.runtime.directory import ClusterDirectory


def measure(encoders, prefill, decode, saturated):
    draw, peers = random.Random(0), PeerRegistry(ClusterDirectory(), "", 0, ChannelConfig())
    for role, count in {"encoder": encoders, "prefill": prefill, "decode": decode}.items():
        for _ in range(count):
            gauges = {
                "unit_seconds": draw.uniform(0.9, 1.1),
                "kv_blocks": 9999,
                "context_length": 8192,
            }
            made = peer(role, peers._on_peer_change, **gauges)
            peers._peers[made.status.id] = made
    shared, times = [draw.randbytes(32) for _ in range(8)], []  # A system prompt.
    for _ in range(2000):
        keys = shared + [draw.randbytes(32) for _ in range(48)]
        for each in peers.all():
            each.streams, each.units = draw.randrange(8), 2 if saturated else draw.randrange(2)
        polled = draw.choice(peers.all())
        polled.update(polled.status, 0, 0)  # As if a poll came between any two requests.
        started = time.perf_counter()
        peers.context_length()
        pick_lm(peers.prefill_candidates(), keys, 1)
        pool = peers.ready(Role.ENCODER)
        for waiting in range(UNITS, 0, -1) if saturated else [UNITS]:
            if saturated:  # Each unit waits for a place to come free.
                draw.choice(pool).units -= 1
            list(assign_units(pool, waiting))
        pick_lm(peers.ready(Role.DECODE), keys, TRANSFER_COST)
        times.append(1e3 * (time.perf_counter() - started))
    p99 = statistics.quantiles(times, n=100)[-1]
    load = "full" if saturated else "half full"
    print(f"{encoders:3} E {prefill:3} P {decode:3} D, encoders {load:9}: ", end="")
    print(f"median {statistics.median(times):.2f} ms, p99 {p99:.2f} ms")


async def main():
    for sizes in ((100, 50, 50), (196, 2, 2), (2, 99, 99)):
        for saturated in (False, True):
            measure(*sizes, saturated)


if __name__ == "__main__":
    asyncio.run(main())
