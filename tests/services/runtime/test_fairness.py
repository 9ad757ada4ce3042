"""The fair ordering, on seeded traffic."""

import pickle
import random
from collections import Counter

import pytest

from triptych.services.runtime.fairness import FairOrder, FairQueue, Share

SEEDS = range(8)


def push_request(queue: FairQueue[Share], share: Share, items: int, work: float = 1.0) -> None:
    for _ in range(items):
        queue.push(share, share, work)


def serve(queue: FairQueue[Share], items: int) -> list[str]:
    return [queue.take(queue.first()).request_id for _ in range(items)]


@pytest.mark.parametrize("seed", SEEDS)
def test_tenants_keep_their_weighted_shares_under_a_flood(seed: int) -> None:
    rng = random.Random(seed)
    weights = {name: rng.uniform(1, 4) for name in ("flood", "a", "b")}
    backlogs = {"flood": 50, "a": 2, "b": 2}
    queue: FairQueue[Share] = FairQueue()
    queued: Counter[str] = Counter()
    served = dict.fromkeys(weights, 0.0)
    for step in range(1500):
        for name, weight in weights.items():
            while queued[name] < backlogs[name]:
                priority = -9 if name == "flood" else 0
                share = Share(name, weight, priority, f"{step}-{queued[name]}")
                queue.push(share, share, rng.uniform(0.1, 3))
                queued[name] += 1
        ticket = queue.first()
        name = queue.take(ticket).tenant
        queued[name] -= 1
        served[name] += ticket.work / weights[name]
    assert max(served.values()) - min(served.values()) <= 3


@pytest.mark.parametrize("seed", SEEDS)
def test_a_huge_request_ends_among_endless_small_ones(seed: int) -> None:
    rng = random.Random(seed)
    queue: FairQueue[Share] = FairQueue()
    push_request(queue, Share(request_id="huge"), 20)
    served: list[str] = []
    for step in range(2000):
        while len(queue) < 24 - served.count("huge"):
            share = Share(tenant=rng.choice(["", "other"]), request_id=f"{step}-{len(queue)}")
            push_request(queue, share, 1, rng.uniform(0.5, 1))
        served += serve(queue, 1)
    assert served.count("huge") == 20


@pytest.mark.parametrize("done", [0, 50, 150, 290])
@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_small_request_passes_huge_ones(done: int, tenant: str) -> None:
    queue: FairQueue[Share] = FairQueue()
    for name in "abc":
        push_request(queue, Share(request_id=name), 100)
    serve(queue, done)
    push_request(queue, Share(tenant=tenant, request_id="small"), 1)
    assert serve(queue, 1) == ["small"]


def test_priority_goes_first_and_then_requests_of_like_size_keep_their_order() -> None:
    queue: FairQueue[Share] = FairQueue()
    for name in "abc":
        push_request(queue, Share(request_id=name), 2)
    push_request(queue, Share(priority=-1, request_id="u"), 3)
    assert "".join(ticket.item.request_id for ticket in queue.in_order()) == "uuuaabbcc"
    assert "".join(serve(queue, 9)) == "uuuaabbcc"


def test_an_idle_tenant_gains_no_credit() -> None:
    queue: FairQueue[Share] = FairQueue()
    late = Share(tenant="late", request_id="late")
    queue.order.open(late)
    push_request(queue, Share(tenant="busy", request_id="busy"), 100)
    serve(queue, 50)
    push_request(queue, late, 50)
    assert serve(queue, 20).count("late") == 10


def test_a_tenant_that_leaves_and_returns_keeps_its_debt() -> None:
    queue: FairQueue[Share] = FairQueue()
    push_request(queue, Share(tenant="steady", request_id="steady"), 100)
    costly = Share(tenant="costly", request_id="costly")
    push_request(queue, costly, 1, work=10)
    assert serve(queue, 1) == ["costly"]
    push_request(queue, costly, 1, work=10)
    assert serve(queue, 11) == ["steady"] * 10 + ["costly"]


def test_work_beyond_the_expected_moves_a_request_back() -> None:
    order = FairOrder()
    first = order.open(Share(request_id="first"))
    second = order.open(Share(request_id="second"))
    order.expect(first, 5)
    order.expect(second, 5)
    order.charge(first, 5)
    assert first.rank() < second.rank()
    order.charge(first, 1)
    assert second.rank() < first.rank()


@pytest.mark.parametrize("seed", SEEDS)
def test_departed_tenants_and_requests_leave_nothing_behind(seed: int) -> None:
    rng = random.Random(seed)
    queue: FairQueue[Share] = FairQueue()
    steady = Share(tenant="steady")
    push_request(queue, steady, 2)
    for step in range(2000):
        push_request(queue, steady, 1)
        share = Share(tenant=rng.choice(["steady", f"t{step // 4}"]), request_id=str(step))
        ticket = queue.push(share, share, rng.uniform(0.1, 2))
        if rng.random() < 0.5:
            queue.cancel(ticket)
        while len(queue) > 4:
            serve(queue, 1)
    assert len(pickle.dumps(queue)) < 4000
    serve(queue, len(queue))
    assert len(pickle.dumps(queue)) < 400
