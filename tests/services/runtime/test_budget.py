import asyncio

from triptych.services.runtime.budget import Budget


async def test_it_serves_by_priority_and_age_and_forgets_the_cancelled():
    budget, served = Budget(10), []

    async def take(name, amount, priority=0):
        await budget.take(amount, priority)
        served.append(name)

    async def settle():
        for _ in range(3):
            await asyncio.sleep(0)
        return served

    await budget.take(8)
    asked = [("left", 9), ("huge", 50), ("small", 1), ("urgent", 2, -1)]
    tasks = [asyncio.create_task(take(*each)) for each in asked]
    assert await settle() == ["urgent"]
    tasks[0].cancel()
    budget.give_back(10)
    assert await settle() == ["urgent", "huge"]
    budget.give_back(50)
    assert await settle() == ["urgent", "huge", "small"]
