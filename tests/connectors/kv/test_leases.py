import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from triptych.connectors import codec
from triptych.connectors.channels import ChannelConfig
from triptych.connectors.kv.leases import KvLeases, frame_key
from triptych.connectors.kv.puller import KvLostError, KvPuller, read_frame
from triptych.protos.internal import kv_pb2, kv_pb2_grpc
from triptych.services.runtime.server import internal_server

KV = torch.randn(2, 2, 40, 3, 8)


def read(start):
    return KV[:, :, start : start + 16]


@pytest.fixture
async def leases():
    server = internal_server(ChannelConfig())
    leases = KvLeases(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", seconds=600)
    kv_pb2_grpc.add_KvServicer_to_server(leases, server)
    await server.start()
    yield leases
    await server.stop(None)


async def pull(ticket, start=0):
    puller = KvPuller(ChannelConfig())
    try:
        return torch.cat([kv async for _, kv in puller.pull(ticket, start)], dim=2)
    finally:
        await puller.close()


async def test_only_what_is_lacking_moves(leases):
    with leases.grant(40, read) as lease:
        assert torch.equal(await pull(lease.ticket, 16), KV[:, :, 16:])


async def test_an_ended_lease_is_never_read(leases):
    with leases.grant(40, lambda start: pytest.fail("read")) as lease:
        pass
    assert len(leases) == 0
    with pytest.raises(KvLostError, match="lease has ended"):
        await pull(lease.ticket)


async def test_expiry_is_checked_for_every_frame(leases):
    starts = []

    def read_then_expire(start):
        starts.append(start)
        lease.expires = 0
        return read(start)

    with leases.grant(40, read_then_expire) as lease, pytest.raises(KvLostError, match="ended"):
        await pull(lease.ticket)
    assert starts == [0]


@given(st.lists(st.integers(0, 5), max_size=6), st.sampled_from(["kv", "other"]), st.integers(0, 9))
def test_a_frame_of_any_shape_is_within_its_ticket_or_refused(shape, name, start):
    ticket = kv_pb2.KvTicket(lease_id="lease", tokens=8)
    entry = codec.encode(frame_key("lease", start), {name: torch.zeros(shape)})
    with contextlib.suppress(codec.BadEntryError):
        assert start < start + read_frame(ticket, start, entry).shape[2] <= 8
    with pytest.raises(codec.BadEntryError, match="another key"):
        read_frame(ticket, start + 1, entry)
