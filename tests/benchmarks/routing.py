"""The gateway's time for routing, the encoder queue and polling, over simulated replicas."""

import asyncio
import random
import statistics
import time

from support.simulation import UNITS, registry
from triptych.services.config.topology import Role
from triptych.services.gateway.routing.dispatcher import EncoderDispatcher, QueuePosition
from triptych.services.gateway.routing.policy import TRANSFER_COST, pick_lm
from triptych.services.runtime.fairness import Share


def routing(replicas):
    """Seconds to pick a prefill and a decode replica for a prompt that opens as all others do."""
    rng, peers = random.Random(0), registry(prefill=replicas // 2, decode=replicas // 2)
    opening, times = [rng.randbytes(32) for _ in range(8)], []
    for _ in range(1000):
        hashes = opening + [rng.randbytes(32) for _ in range(48)]
        for peer in peers.all():
            peer.streams, peer.kv_blocks = rng.randrange(8), rng.randrange(2000)
        started = time.perf_counter()
        peers.context_length()
        for pool, cost in (
            (peers.prefill_candidates(), 1),
            (peers.ready(Role.DECODE), TRANSFER_COST),
        ):
            pick_lm(pool, hashes, cost).remember_prefix(hashes)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


async def dispatching(replicas, queued):
    """Seconds a unit, with every encoder full and so many units waiting: one ends, the next leaves
    the queue, and a new one joins it. Also the seconds to take in one poll of each encoder."""
    peers, running = registry(encoder=replicas), asyncio.Queue()
    dispatcher, rng = EncoderDispatcher(peers), random.Random(0)

    async def keep_encoding():
        while True:
            position = QueuePosition(work=1, shares=[Share(priority=rng.randrange(3))])
            async with dispatcher.acquire(position):
                running.put_nowait(encoded := asyncio.Event())
                await encoded.wait()

    tasks = [asyncio.create_task(keep_encoding()) for _ in range(2 * replicas + queued)]
    tasks.append(asyncio.create_task(dispatcher.run()))
    await asyncio.sleep(0.1)
    started, count = time.perf_counter(), 50 * UNITS
    for _ in range(count):
        (await running.get()).set()
        while running.qsize() < 2 * replicas:
            await asyncio.sleep(0)
    dispatched = time.perf_counter()
    for peer in peers.all():
        peer.update(peer.status)
        await asyncio.sleep(0)
    polled = time.perf_counter()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return (dispatched - started) / count, polled - dispatched


async def main():
    print("replicas  routing, ms  a unit behind 100, ms  behind 10,000, ms  a round of polls, ms")
    for replicas in (10, 100, 1000):
        short, _ = await dispatching(replicas, 100)
        long, polls = await dispatching(replicas, 10_000)
        figures = (f"{1e3 * seconds:17.3f}" for seconds in (routing(replicas), short, long, polls))
        print(f"{replicas:8}", *figures)


if __name__ == "__main__":
    asyncio.run(main())
