"""Which failures count as strikes, and that an encoder's suspects take turns."""

import asyncio
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from triptych.services.gateway.pipeline.embeddings import EncodeCoordinator
from triptych.services.gateway.pipeline.retries import SUSPECT_STRIKES
from triptych.services.gateway.routing.peer import PeerError

PEER = SimpleNamespace(status=SimpleNamespace(id="encoder-1"))
PEERS = SimpleNamespace(ready_count=lambda: 1, wait_seconds=60)


def coordinator():
    return EncodeCoordinator(PEERS, ec=None, metrics=None, stores=True)


async def fail(retries, code=StatusCode.UNAVAILABLE, accepted=True):
    async with retries.attempt():
        raise PeerError(PEER, code, "lost", accepted)
    retries.note_progress()  # The next attempt then has no backoff to wait for.


@pytest.mark.parametrize(
    ("code", "accepted", "strikes"),
    [
        (StatusCode.UNAVAILABLE, True, 1),
        (StatusCode.UNAVAILABLE, False, 0),
        (StatusCode.ABORTED, True, 0),
    ],
)
def test_only_the_loss_of_a_replica_that_had_taken_the_work_is_a_strike(code, accepted, strikes):
    retries = coordinator().new_retries()
    asyncio.run(fail(retries, code, accepted))
    assert retries.strikes == strikes


def test_a_suspect_waits_until_the_one_before_it_is_cleared():
    async def run():
        shared = coordinator()
        first = shared.new_retries()
        second = shared.new_retries()
        for retries in [first, second] * SUSPECT_STRIKES:
            await fail(retries)
        async with first.attempt():
            waiting = asyncio.create_task(fail(second))
            for _ in range(10):
                await asyncio.sleep(0)
            assert not waiting.done()
            first.clear_strikes()
            await waiting

    asyncio.run(run())
