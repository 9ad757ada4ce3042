"""An embedding's way from its encoder to an LM replica, past the store."""

import asyncio
import contextlib

import pytest
import torch

from support.transports import CHOICES, endpoint, used
from triptych.connectors.ec import open_connector, outbox
from triptych.connectors.ec.device_heap import DeviceHeap
from triptych.connectors.ec.outbox import EmbeddingOutbox
from triptych.connectors.ec.reader import EmbeddingReader
from triptych.connectors.transports.heap import HostHeap
from triptych.protos.internal import encoder_pb2_grpc
from triptych.runners.execution.page_pools import LocalPagePool

MB = 1 << 20
EMBEDDING = torch.randn(300, 1000).bfloat16()


@contextlib.asynccontextmanager
async def pair(folder, choice="auto", heap_bytes=4 * MB, on_device=(False, False), staging=MB):
    """An encoder's outbox, and a function that reads from it. Host memory stands for a device's."""
    ec, outboxes = open_connector(f"file://{folder}", list), []

    def heaps(transports, has_device):
        pool = LocalPagePool(torch.empty(staging, dtype=torch.uint8))
        device = DeviceHeap(pool, transports) if has_device else None
        return HostHeap(heap_bytes, transports), device

    async def serve(transports, server):
        outboxes.append(EmbeddingOutbox(ec, *heaps(transports, on_device[0])))
        encoder_pb2_grpc.add_EmbeddingsServicer_to_server(outboxes[0], server)

    async with endpoint(choice, add_services=serve) as encoder, endpoint(choice) as lm:
        reader = EmbeddingReader(ec, lm, *heaps(lm, on_device[1]))
        reader.transports, reader.encoder = lm, encoder.address
        yield outboxes[0], reader
        await reader.close()


def lies_in_heap(tensor, reader):
    return 0 <= tensor.data_ptr() - reader._heap.memory.host.ctypes.data < reader._heap.memory.size


@pytest.mark.parametrize("choice", CHOICES)
async def test_it_is_used_where_a_transport_put_it_and_is_stored_too(tmp_path, choice):
    async with pair(tmp_path, choice) as (box, reader):
        stored = box.add(b"key", EMBEDDING)
        first = await reader.read(b"key", reader.encoder)
        assert torch.equal(first, EMBEDDING) and lies_in_heap(first, reader)
        assert used(reader.transports) == {choice}
        await stored
        assert box.take(b"key") is None
        assert torch.equal(await reader.read(b"key", reader.encoder), EMBEDDING)


async def test_one_that_fits_no_heap_comes_in_chunks(tmp_path):
    async with pair(tmp_path, heap_bytes=MB // 4) as (box, reader):
        box.add(b"key", embedding := EMBEDDING.repeat(4, 1))
        assert torch.equal(await reader.read(b"key", reader.encoder), embedding)
        assert not used(reader.transports)


@pytest.mark.parametrize(
    ("on_device", "staging", "through_host"),
    [((True, True), MB, False), ((True, True), MB // 4, True), ((False, True), MB, True)],
)
async def test_between_devices_it_is_staged_there_if_it_fits(
    tmp_path, on_device, staging, through_host
):
    async with pair(tmp_path, on_device=on_device, staging=staging) as (box, reader):
        await box.add(b"key", EMBEDDING)
        embedding = await reader.read(b"key", reader.encoder)
        assert torch.equal(embedding, EMBEDDING)
        assert lies_in_heap(embedding, reader) == through_host


async def test_unread_embeddings_take_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "UNREAD_BYTES", 2 * EMBEDDING.nbytes)
    async with pair(tmp_path) as (box, _):
        await asyncio.gather(*(box.add(bytes([n]), EMBEDDING) for n in range(4)))
        assert [box.take(bytes([n])) is not None for n in range(4)] == [False, False, True, True]
