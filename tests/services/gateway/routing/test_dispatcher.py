import asyncio
import random

import pytest

from support.simulation import registry
from triptych.services.gateway.routing.dispatcher import EncoderDispatcher, QueuePosition
from triptych.services.runtime.fairness import Share


class Units:
    """Units on their way through a dispatcher with one encoder, which ends none until `finish`."""

    def __init__(self):
        self.peers = registry(encoder=1)
        self.dispatcher = EncoderDispatcher(self.peers)
        self.sent = []
        self.slots = []
        self.tasks = {}
        self._opened = asyncio.Event()

    async def add(self, *shares):
        positions = [QueuePosition(work=1, shares=[share]) for share in shares]
        for position in positions:
            self.tasks[position] = asyncio.create_task(self._encode(position))
        await asyncio.sleep(0)
        return positions

    async def assign(self):
        self.dispatcher.assign()
        await asyncio.sleep(0)

    async def finish(self):
        running = asyncio.create_task(self.dispatcher.run())
        self._opened.set()
        await asyncio.wait(self.tasks.values())
        running.cancel()
        assert (self.dispatcher.units, self.peers.all()[0].units) == (0, 0)

    async def _encode(self, position):
        async with self.dispatcher.acquire(position) as slot:
            self.sent.append(position)
            self.slots.append(slot)
            await self._opened.wait()


@pytest.mark.parametrize("seed", range(10))
async def test_a_shared_unit_leaves_once_at_its_best_priority_through_cancellations(seed):
    rng = random.Random(seed)
    units = Units()
    positions = await units.add(*(Share(priority=rng.randint(-2, 2)) for _ in range(60)))
    for position in rng.sample(positions, 20):
        units.dispatcher.add_share(position, Share(priority=rng.randint(-3, 3)))
    cancelled = rng.sample(positions, 20)
    for position in cancelled:
        units.tasks[position].cancel()
    await units.finish()
    assert sorted(map(positions.index, units.sent)) == [
        index for index, position in enumerate(positions) if position not in cancelled
    ]
    priorities = [min(share.priority for share in position.shares) for position in units.sent]
    assert priorities == sorted(priorities)


async def test_requests_of_like_size_keep_their_order():
    units = Units()
    positions = await units.add(*(Share(request_id=name) for name in "aaabbbccc"))
    await units.finish()
    assert units.sent == positions


@pytest.mark.parametrize("tenant", ["", "other"])
async def test_a_light_unit_goes_to_an_encoder_that_a_heavy_request_has_filled(tenant):
    units = Units()
    await units.add(*(Share(request_id="heavy") for _ in range(50)))
    await units.assign()
    assert [slot.later_units for slot in units.slots] == [49, 48]
    [light, _] = await units.add(Share(tenant, request_id="1"), Share(tenant, request_id="2"))
    await units.assign()
    await units.assign()
    assert units.sent[2:] == [light]
    await units.finish()


async def test_tenants_share_an_encoder_by_weight():
    units = Units()
    await units.add(*(Share("flood", request_id=str(number)) for number in range(300)))
    await units.add(*(Share("other", weight=2) for _ in range(60)))
    await units.finish()
    assert [slot.share.tenant for slot in units.slots[:60]].count("other") == 40
