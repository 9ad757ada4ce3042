"""The KV connector's promises, on every transport."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import torch

from support.transports import CHOICES, endpoint, used
from triptych.connectors.kv.consumer import KvConsumer
from triptych.connectors.kv.interface import KvLostError
from triptych.connectors.kv.producer import KvProducer, Lease
from triptych.protos.internal import kv_pb2_grpc
from triptych.runners.execution.page_pools import LocalPagePool

BLOCKS, STATES = torch.randn(12, 2, 3, 2, 256), torch.randn(4, 2, 50)
PAGES = [3, 4, 5, 9, 2]  # Four blocks, and a slot of state.
TARGETS = [(0, 7), (0, 8), (0, 0), (0, 1), (1, 3)]

pytestmark = pytest.mark.parametrize("choice", CHOICES)


@contextlib.asynccontextmanager
async def handoff(
    choice, sent=torch.float32, received=torch.float32, blocks_like=BLOCKS, blocks=BLOCKS
):
    ends = SimpleNamespace(endings=[])

    async def serve(transports, server):
        pools = [LocalPagePool(blocks.to(sent)), LocalPagePool(STATES)]
        ends.producer = KvProducer(pools, transports, lease_seconds=600)
        kv_pb2_grpc.add_KvServicer_to_server(ends.producer, server)

    async with endpoint(choice, add_services=serve), endpoint(choice) as ends.transports:
        ends.blocks = torch.zeros_like(blocks_like, dtype=received)
        ends.states = torch.zeros_like(STATES)
        pools = [LocalPagePool(ends.blocks), LocalPagePool(ends.states)]
        consumer, ends.lease = (
            KvConsumer(pools, ends.transports),
            Lease(ends.producer, ends.endings.append),
        )
        ends.pull = lambda start=0: consumer.pull(ends.lease.ticket, TARGETS, start)
        yield ends
        await consumer.close()


async def test_only_the_pages_that_are_lacking_move(choice):
    async with handoff(choice) as ends:
        ends.lease.update(PAGES, complete=True)
        await ends.pull(start=1)
    expected = torch.zeros_like(BLOCKS)
    expected[[8, 0, 1]] = BLOCKS[[4, 5, 9]]
    assert torch.equal(ends.blocks, expected)
    assert torch.equal(ends.states[3], STATES[2])
    assert (ends.endings, ends.producer.leases, used(ends.transports)) == ([True], {}, {choice})


async def test_pages_move_before_the_prompt_is_complete(choice):
    async with handoff(choice) as ends:
        pulling = asyncio.create_task(ends.pull())
        ends.lease.update(PAGES[:2], complete=False)
        while not torch.equal(ends.blocks[7:9], BLOCKS[3:5]):
            assert not (await asyncio.wait([pulling], timeout=0.01))[0]
        assert not ends.blocks[0].any()
        ends.lease.update(PAGES, complete=True)
        await pulling
    assert torch.equal(ends.blocks[:2], BLOCKS[[5, 9]])


@pytest.mark.parametrize("sent", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("received", [torch.float32, torch.bfloat16])
async def test_pages_travel_in_the_senders_type(choice, sent, received):
    async with handoff(choice, sent, received) as ends:
        ends.lease.update(PAGES, complete=True)
        await ends.pull()
    assert torch.equal(ends.blocks[[7, 8, 0, 1]], BLOCKS[PAGES[:4]].to(sent).to(received))
    moved = sum(status.bytes for status in ends.transports.status())
    assert moved == 4 * BLOCKS[0].to(sent).nbytes + STATES[0].nbytes


@pytest.mark.parametrize("towards_gpu", [True, False])
async def test_pages_are_converted_between_layouts(choice, towards_gpu):
    hnd = torch.randn(12, 2, 3, 2, 16, 16)
    sent, like = (BLOCKS, hnd) if towards_gpu else (hnd, BLOCKS)
    async with handoff(choice, blocks_like=like, blocks=sent) as ends:
        ends.lease.update(PAGES, complete=True)
        await ends.pull()
    on_cpu, on_gpu = (sent[PAGES[:4]], ends.blocks[[7, 8, 0, 1]])[:: 1 if towards_gpu else -1]
    keys, values = on_cpu.view_as(on_gpu).unbind(3)
    assert torch.equal(torch.stack([keys.mT, values], 3), on_gpu)


async def test_an_ended_lease_is_never_read(choice):
    async with handoff(choice) as ends:
        ends.lease.update(PAGES, complete=True)
        ends.lease.end()
        with pytest.raises(KvLostError, match="lease has ended"):
            await ends.pull()
    assert not ends.blocks.any()


async def test_a_lease_that_lapses_during_the_last_read_is_lost(choice):
    async with handoff(choice) as ends:

        async def read_then_lapse(*arguments, real=ends.transports.read):
            await real(*arguments)
            if ends.states.any():
                ends.lease.finish(released=False)

        ends.transports.read = read_then_lapse
        ends.lease.update(PAGES, complete=True)
        with pytest.raises(KvLostError, match="lease has ended"):
            await ends.pull()
    assert ends.endings == [False]


async def test_pages_of_another_shape_or_number_are_refused(choice):
    async with handoff(choice, blocks_like=BLOCKS.transpose(1, 2).contiguous()) as ends:
        ends.lease.update(PAGES, complete=True)
        with pytest.raises(KvLostError, match="another shape"):
            await ends.pull()
    async with handoff(choice) as ends:
        ends.lease.update(PAGES[:3], complete=True)
        with pytest.raises(KvLostError, match="3 pages, not 5"):
            await ends.pull()
