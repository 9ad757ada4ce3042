import asyncio
import threading
from functools import partial

import pytest

from triptych.services.runtime import fair_threads
from triptych.services.runtime.fair_threads import FairThreads
from triptych.services.runtime.fairness import Share


async def test_a_light_job_waits_only_for_the_job_in_hand():
    threads = FairThreads(1, "test")
    released = threading.Event()
    order = []

    def start(function, tenant, name, seconds):
        return asyncio.create_task(threads.run(function, Share(tenant, request_id=name), seconds))

    in_hand = start(released.wait, "flood", "in hand", 1000)
    jobs = [("flood", f"heavy {number}", 1000) for number in range(3)]
    jobs += [("flood", "own", 1), ("other", "other", 1000)]
    tasks = [start(partial(order.append, name), tenant, name, cost) for tenant, name, cost in jobs]
    await asyncio.sleep(0)
    tasks[1].cancel()
    in_hand.cancel()
    await asyncio.wait([in_hand, tasks[1]])
    assert not order  # A cancelled job keeps its thread until it ends.
    released.set()
    await asyncio.wait(tasks)
    assert order == ["other", "own", "heavy 0", "heavy 2"]


async def test_other_jobs_run_between_the_slices_of_a_long_one(monkeypatch):
    monkeypatch.setattr(fair_threads, "SLICE_SECONDS", -1)
    threads = FairThreads(1, "test")
    order = []
    long = threads.collect(map(order.append, range(3)), Share(request_id="long"))
    short = threads.run(partial(order.append, "short"), Share(request_id="short"))
    collected, _ = await asyncio.gather(long, short)
    assert order == [0, "short", 1, 2]
    assert len(collected) == 3


async def test_a_failure_frees_its_thread():
    threads = FairThreads(1, "test")
    with pytest.raises(ZeroDivisionError):
        await threads.run(lambda: 1 / 0, Share())
    assert await threads.run(lambda: 1, Share()) == 1
