import asyncio
import random

import pytest

from support.simulation import registry
from triptych.services.gateway.routing.dispatcher import EncoderDispatcher


@pytest.mark.parametrize("seed", range(10))
async def test_units_leave_by_priority_and_age_through_promotions_and_cancellations(seed):
    rng, peers, order, opened = random.Random(seed), registry(encoder=1), [], asyncio.Event()
    dispatcher = EncoderDispatcher(peers)

    async def encode(position):
        async with dispatcher.acquire(position):
            order.append(position)
            await opened.wait()

    positions = [dispatcher.new_position(rng.randint(-2, 2)) for _ in range(60)]
    tasks = [asyncio.create_task(encode(position)) for position in positions]
    await asyncio.sleep(0)
    for position in rng.sample(positions, 20):
        dispatcher.promote(position, rng.randint(-3, 3))
    running = asyncio.create_task(dispatcher.run())
    for task in rng.sample(tasks, 20):
        task.cancel()
    opened.set()
    await asyncio.wait(tasks)
    running.cancel()
    kept = [p for p, task in zip(positions, tasks, strict=True) if not task.cancelled()]
    assert order == sorted(kept, key=lambda position: (position.priority, position.age))
    assert (dispatcher.units, peers.all()[0].units) == (0, 0)
