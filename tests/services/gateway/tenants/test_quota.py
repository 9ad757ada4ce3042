"""Several gateways' quotas around one ledger, on a clock that the test moves."""

import asyncio
import contextlib
import itertools
import random

import pytest

from triptych.services.config.settings import TenantLimits
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.request.result import RequestResult
from triptych.services.gateway.tenants import quota
from triptych.services.gateway.tenants.tenant import Tenant
from triptych.services.runtime.quota import SILENCE_SECONDS, QuotaLedger


class Cluster:
    """It stands for the arbiter too."""

    def __init__(self, monkeypatch, **limits):
        self.now = 1000
        self.ledger = QuotaLedger()
        monkeypatch.setattr(quota, "_now", lambda: self.now)
        tenant = Tenant("team", limits=TenantLimits(**limits))
        self.gateways = [quota.TenantQuota(tenant, name, self) for name in "abc"]

    async def sync(self, request):
        await asyncio.sleep(0)
        # The ledger's host has a clock of its own.
        return self.ledger.sync(request, self.now + 777) if self.ledger else None

    async def start(self, gateway, tokens=0):
        """Returns a stack that holds a running request, or None if it is refused."""
        result = RequestResult()
        with contextlib.ExitStack() as held:
            try:
                self.gateways[gateway].check()
                await self.gateways[gateway].admit(result, held)
            except RequestError as error:
                self.refusal = error
                return None
            result.usage.prompt_tokens = tokens
            return held.pop_all()

    async def burst(self, gateways, tokens=0):
        started = await asyncio.gather(*(self.start(gateway, tokens) for gateway in gateways))
        return [held for held in started if held]

    async def end(self, requests):
        for held in requests:
            held.close()
        for _ in range(10):  # The reports take a few turns of the loop.
            await asyncio.sleep(0)


@pytest.mark.parametrize("spread", [(1, 1, 1), (20, 1, 0), (1, 0, 0)])
@pytest.mark.parametrize("limits", [{"requests_per_minute": 50}, {"tokens_per_minute": 50_000}])
def test_a_flood_gets_its_limit_in_each_minute_however_it_is_spread(monkeypatch, spread, limits):
    async def flood():
        cluster = Cluster(monkeypatch, **limits)
        choose = random.Random(0)
        parts = []  # Of the limit, in each 5 s.
        for _ in range(36):
            gateways = choose.choices(range(3), spread, k=40)
            sizes = [choose.randint(700, 1300) for _ in gateways]
            started = await asyncio.gather(*map(cluster.start, gateways, sizes))
            admitted = list(itertools.compress(sizes, started))
            is_of_tokens = "tokens_per_minute" in limits
            parts.append(sum(admitted) / 50_000 if is_of_tokens else len(admitted) / 50)
            await cluster.end(filter(None, started))
            cluster.now += 5
        return parts

    parts = asyncio.run(flood())
    assert [sum(parts[at : at + 12]) for at in range(25)] == pytest.approx([1] * 25, abs=0.1)


def test_tokens_past_the_limit_are_repaid_and_the_headers_say_when(monkeypatch):
    async def run():
        cluster = Cluster(monkeypatch, tokens_per_minute=1000)
        await cluster.end(await cluster.burst([0], tokens=3500))
        assert not await cluster.start(1)
        assert cluster.refusal.headers == {
            "retry-after": "180",
            "x-ratelimit-limit-tokens": "1000",
            "x-ratelimit-remaining-tokens": "0",
            "x-ratelimit-reset-tokens": "4m0s",
        }
        cluster.now += 179
        assert not await cluster.start(2)
        cluster.now += 1
        assert await cluster.start(2)

    asyncio.run(run())


def test_places_come_back_from_a_cancelled_request_and_a_lost_gateway(monkeypatch):
    async def run():
        cluster = Cluster(monkeypatch, requests=4)
        asking = asyncio.create_task(cluster.start(2))
        await asyncio.sleep(0)
        asking.cancel()
        await cluster.end([])
        lost = await cluster.burst([0] * 9)
        assert len(lost) == 4
        cluster.gateways[0].close()
        assert not await cluster.start(1)
        cluster.now += SILENCE_SECONDS + 1
        assert len(await cluster.burst([1, 2] * 9)) == 4

    asyncio.run(run())


def test_counts_outlive_the_arbiter(monkeypatch):
    async def run():
        cluster = Cluster(monkeypatch, requests_per_minute=10)
        await cluster.end(await cluster.burst([0] * 4))
        await cluster.end(await cluster.burst([1] * 4))
        cluster.ledger = None
        held = await cluster.burst([1] * 9)
        assert len(held) == 2
        cluster.ledger = QuotaLedger()
        await cluster.end(held)
        await cluster.gateways[0]._sync()
        assert not await cluster.start(2)

    asyncio.run(run())
