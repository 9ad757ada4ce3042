import asyncio

from triptych.services.runtime.budget import Budget
from triptych.services.runtime.fairness import Share


class Takers:
    def __init__(self, total):
        self.budget = Budget(total)
        self.grants = {}

    def ask(self, name, amount, **share):
        async def take():
            self.grants[name] = await self.budget.take(amount, Share(request_id=name, **share))

        return asyncio.create_task(take())

    def give_back(self, *names):
        for name in names:
            self.budget.give_back(self.grants.pop(name))

    async def holders(self):
        for _ in range(5):
            await asyncio.sleep(0)
        return list(self.grants)


async def test_it_serves_by_priority_and_size_and_forgets_the_cancelled():
    takers = Takers(10)
    takers.ask("first", 8)
    left = takers.ask("left", 9)
    takers.ask("huge", 50)
    takers.ask("urgent", 2, priority=-1)
    takers.ask("small", 1)
    assert await takers.holders() == ["first", "urgent"]
    left.cancel()
    await takers.holders()
    takers.give_back("first", "urgent")
    assert await takers.holders() == ["small"]
    takers.give_back("small")
    assert await takers.holders() == ["huge"]


async def test_small_amounts_neither_wait_for_large_ones_nor_delay_them():
    takers = Takers(160)
    for name in "abc":
        takers.ask(name, 80, priority=-1)
    for name in "12345":
        takers.ask(name, 10)
    assert await takers.holders() == list("ab1234")
    takers.give_back("a")
    assert await takers.holders() == list("b1234c")
    takers.give_back("1")
    assert await takers.holders() == list("b234c5")


async def test_an_amount_that_is_cancelled_as_it_is_granted_comes_back():
    takers = Takers(10)
    takers.ask("first", 10)
    cancelled = takers.ask("cancelled", 10)
    takers.ask("last", 10)
    await takers.holders()
    takers.give_back("first")
    cancelled.cancel()
    assert await takers.holders() == ["last"]
