import errno
import os
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.transports import NEEDS_NIXL, endpoint, random_bytes, used
from triptych.connectors.channels import ChannelConfig
from triptych.connectors.transports import nixl
from triptych.connectors.transports.arena import PAGE_BYTES, Arena
from triptych.connectors.transports.interface import HostMemory, Region, TransportError, page_runs

SOURCE = random_bytes(5 << 20)


async def transport_between(exporter, reader, change_offer=lambda offer: None):
    async with endpoint(exporter) as theirs, endpoint(reader) as ours:
        offer, target = theirs.export(HostMemory(SOURCE)), HostMemory(np.zeros_like(SOURCE))
        change_offer(offer)
        await ours.read(offer, target, [Region(0, 0, len(SOURCE))], "kv")
        assert np.array_equal(target.host, SOURCE)
        [name] = used(ours)
        return name


def on_another_host(offer):
    offer.descriptors["shm"] = b"\0triptych-of-another-host"


@pytest.mark.parametrize(
    ("exporter", "reader", "expected"),
    [
        ("auto", "auto", "shm"),
        ("tcp", "auto", "tcp"),
        ("auto", "tcp", "tcp"),
        ("shm", "tcp", "grpc"),
    ],
)
async def test_a_pair_takes_the_best_that_both_have(exporter, reader, expected):
    assert await transport_between(exporter, reader) == expected


@pytest.mark.parametrize(
    ("rdma", "expected"), [(False, "tcp"), pytest.param(True, "nixl", marks=NEEDS_NIXL)]
)
async def test_nixl_serves_between_hosts_that_have_rdma(monkeypatch, rdma, expected):
    monkeypatch.setattr(nixl, "_has_rdma", lambda: rdma)
    assert await transport_between("auto", "auto", on_another_host) == expected


async def test_a_lack_of_shared_memory_falls_back_and_says_so(monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    assert await transport_between("auto", "auto") == "tcp"
    assert "by tcp, after shm: [Errno 28]" in caplog.text


async def test_a_closed_port_falls_back_to_grpc():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))

        def firewall(offer):
            offer.descriptors["tcp"] = b"%d" % unheard.getsockname()[1]

        assert await transport_between("tcp", "tcp", firewall) == "grpc"


async def test_grpc_needs_the_cluster_token_as_well_as_the_key():
    async with endpoint("shm") as theirs, endpoint("tcp", ChannelConfig("wrong")) as ours:
        offer, target = theirs.export(HostMemory(SOURCE)), HostMemory(np.zeros_like(SOURCE))
        with pytest.raises(TransportError, match="cluster token"):
            await ours.read(offer, target, [Region(0, 0, 8)], "kv")


async def test_forcing_nixl_without_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(nixl, "is_installed", lambda: False)
    with pytest.raises(TransportError, match=r"pip install nixl"):
        async with endpoint("nixl"):
            pass


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_runs_cover_the_same_pages_and_none_could_be_longer(pairs):
    runs = page_runs(pairs, 10)
    pages = [
        ((r.source + at) // 10, (r.target + at) // 10) for r in runs for at in range(0, r.size, 10)
    ]
    assert pages == pairs
    for one, other in zip(runs, runs[1:], strict=False):  # noqa: RUF007
        assert (one.source + one.size, one.target + one.size) != other[:2]


@given(st.lists(st.integers(-5, 5 * PAGE_BYTES), max_size=40))
def test_an_arena_keeps_each_allocation_whole(steps):
    arena, held = Arena(12 * PAGE_BYTES), []
    for step in steps:
        if step <= 0 and held:
            arena.free(held.pop(step % len(held))[0])
        elif step > 0 and (pages := arena.allocate(step)):
            arena.put(pages, data := os.urandom(step))
            held.append((pages, data))
        assert all(arena.get(pages, len(data)) == data for pages, data in held)
        assert arena.free_bytes == (12 - sum(len(pages) for pages, _ in held)) * PAGE_BYTES
