"""What every transport promises, against an exporter in another process."""

import asyncio
import contextlib
import os
import random
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from support.certificates import Authority
from support.transports import CHOICES, config_with, endpoint, exporter_process, random_bytes, used
from triptych.connectors.transports import selection
from triptych.connectors.transports.interface import HostMemory, Region, TransportError

SIZE = 24 << 20
SOURCE = random_bytes(SIZE)
WHOLE = [Region(0, 0, SIZE)]


@contextlib.contextmanager
def exporter_of(name, tls):
    """Its offer names this transport alone, so that nothing can fall back."""
    with exporter_process("tcp" if name == "grpc" else name, SIZE, tls=tls) as (process, offer):
        for other in set(offer.descriptors) - {name}:
            del offer.descriptors[other]
        yield process, offer


@pytest.fixture(
    scope="module",
    params=[*CHOICES, "grpc", "tcp+tls", pytest.param("grpc+tls", marks=pytest.mark.slow)],
)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def name(variant):
    return variant.removesuffix("+tls")


@pytest.fixture(scope="module")
def tls(variant, tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls")).issue() if "+tls" in variant else None


@pytest.fixture(scope="module")
def exporter(name, tls):
    with exporter_of(name, tls) as exporter:
        yield exporter


@pytest.fixture
async def reader(name, tls):
    async with endpoint("tcp" if name == "grpc" else name, config_with(tls)) as transports:
        yield transports


@pytest.fixture
def target():
    return HostMemory(np.zeros(SIZE, np.uint8))


@contextlib.contextmanager
def frozen(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        while psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
            pass
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


async def test_concurrent_reads_fill_their_regions_and_nothing_else(name, exporter, reader, target):
    rng, expected, regions = random.Random(0), np.zeros(SIZE, np.uint8), []
    cuts = sorted(rng.sample(range(SIZE), 200))
    for start, end in [(0, cuts[0]), *zip(cuts[1::2], cuts[2::2], strict=False)]:
        regions.append(Region(source := rng.randrange(SIZE - (end - start)), start, end - start))
        expected[start:end] = SOURCE[source : source + end - start]
    await asyncio.gather(*(reader.read(exporter[1], target, regions[n::5], "kv") for n in range(5)))
    assert np.array_equal(target.host, expected)
    [status] = reader.status()
    assert (status.payload, status.transport) == ("kv", name)
    assert status.bytes == sum(region.size for region in regions)
    assert status.seconds > 0


@pytest.mark.parametrize("region", [Region(SIZE - 4, 0, 8), Region(0, SIZE - 4, 8)])
async def test_a_region_past_either_end_fails_alone(exporter, reader, target, region):
    with pytest.raises(TransportError):
        await reader.read(exporter[1], target, [region], "kv")
    assert not target.host.any()
    await reader.read(exporter[1], target, WHOLE, "kv")
    assert np.array_equal(target.host, SOURCE)


async def test_the_address_alone_reads_nothing(name, exporter, reader, target):
    offer = type(exporter[1])()
    offer.CopyFrom(exporter[1])
    offer.key = bytes(len(offer.key))
    if name == "nixl":  # Its own keys to the memory are in its descriptor.
        offer.descriptors[name] = b""
    with pytest.raises(TransportError):
        await reader.read(offer, target, WHOLE, "kv")
    assert not target.host.any()


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_nothing_is_written_after_a_read_has_ended(exporter, reader, target, ending):
    process, offer = exporter
    await reader.read(offer, target, [Region(0, 0, 1)], "kv")
    with frozen(process):
        reading = asyncio.create_task(reader.read(offer, target, WHOLE, "kv"))
        await asyncio.sleep(0.1)
        if ending == "cancel":
            reading.cancel()
        # A one-sided read may succeed all the same.
        with contextlib.suppress(asyncio.CancelledError, TransportError):
            await reading
        target.host[:] = 0
    await reader.read(offer, other := HostMemory(np.zeros(SIZE, np.uint8)), WHOLE, "kv")
    assert np.array_equal(other.host, SOURCE)
    assert not target.host.any()


async def test_a_killed_exporter_fails_the_read_and_leaves_nothing(
    name, tls, reader, target, monkeypatch
):
    def windows():
        return Path("/proc/self/maps").read_text().count("triptych-window")

    monkeypatch.setattr(selection, "IDLE_SECONDS", 0.2)
    segments, mapped = set(Path("/dev/shm").iterdir()), windows()
    with exporter_of(name, tls) as (process, offer):

        async def keep_reading():
            while True:
                await reader.read(offer, target, WHOLE, "kv")

        reading = asyncio.create_task(keep_reading())
        while not used(reader):
            assert not (await asyncio.wait([reading], timeout=0.01))[0]
        process.kill()
        with pytest.raises(TransportError):
            await reading
    del reading
    assert windows() <= mapped
    assert set(Path("/dev/shm").iterdir()) <= segments
