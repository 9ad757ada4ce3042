"""The conformance suite of EC back ends, and then what is particular to each."""

import asyncio
import contextlib
import os
import shutil
import stat

import pytest
import valkey

from support.certificates import Authority
from support.processes import free_ports, valkey_server
from support.transports import CHOICES, endpoint, used
from triptych.connectors.channels import ChannelConfig
from triptych.connectors.ec import EcError, open_connector
from triptych.connectors.transports.heap import HostHeap
from triptych.connectors.transports.interface import TransportError
from triptych.services.store.service import StoreService

MB = 1 << 20
CAPACITY_MB = 8


def key(number):
    return number.to_bytes(32, "big")


@contextlib.asynccontextmanager
async def store(choice="auto"):
    services = []

    async def serve(transports, server):
        services.append(service := StoreService(CAPACITY_MB * MB, transports))
        service.address, service.transports = transports.address, transports
        await service.start(server)

    async with endpoint(choice, ChannelConfig(), serve):
        yield services[0]


@contextlib.asynccontextmanager
async def store_client(service, choice="auto"):
    async with endpoint(choice, ChannelConfig()) as transports:
        connector = open_connector("store://", lambda: [service.address])
        connector.transports, connector.heap = transports, HostHeap(64 * MB, transports)

        async def push(mm_hash, data):
            entry = connector.heap.allocate(len(data))
            entry[:] = memoryview(data)
            await connector.push_from(connector.heap, mm_hash, entry)

        async def pull(mm_hash):
            entry = await connector.pull_into(connector.heap, mm_hash)
            return None if entry is None else entry.tobytes()

        connector.push, connector.pull = push, pull
        yield connector
        await connector.close()


@pytest.fixture(scope="module")
def valkey_url():
    with valkey_server("--maxmemory", f"{4 * CAPACITY_MB}mb") as url:
        yield url


@pytest.fixture(params=["store", "file", "valkey", *CHOICES])
async def pair(request, tmp_path):
    """A writer and a reader of one back end. A transport's name stands for the store with that."""
    if request.param not in ("store", "file", "valkey"):
        async with (
            store(choice := request.param) as service,
            store_client(service, choice) as writer,
            store_client(service, choice) as reader,
        ):
            yield writer, reader
            assert used(service.transports) | used(reader.transports) <= {choice}
        return
    url = {"store": "store://", "file": f"file://{tmp_path}?max_mb={CAPACITY_MB}"}.get(
        request.param
    )
    if not url:
        url = request.getfixturevalue("valkey_url")
        valkey.from_url(url).flushall()
    async with store() as service:
        connectors = [open_connector(url, lambda: [service.address]) for _ in range(2)]
        yield connectors
        for connector in connectors:
            await connector.close()


bounds_itself = pytest.mark.parametrize("pair", ["store", "file", "shm"], indirect=True)


async def test_what_one_pushes_another_pulls(pair):
    (writer, reader), entry = pair, os.urandom(5 * MB + 3)
    assert await reader.pull(key(1)) is None
    await writer.push(key(1), entry)
    assert await reader.has([key(2), key(1), key(1)]) == [False, True, True]
    assert await reader.has([]) == []
    assert await reader.pull(key(1)) == entry


async def test_readers_see_a_replaced_entry_whole(pair):
    (writer, reader), entries = pair, [bytes([n]) * (MB + n) for n in range(4)]
    await writer.push(key(1), entries[0])
    calls = [call for e in entries for call in (writer.push(key(1), e), reader.pull(key(1)))]
    assert all(pulled in entries for pulled in (await asyncio.gather(*calls))[1::2])
    await writer.push(key(1), b"last")
    assert await reader.pull(key(1)) == b"last"


@bounds_itself
async def test_it_is_bounded_and_keeps_what_is_used(pair):
    writer, reader = pair
    for number in range(20):
        await writer.push(key(number), bytes(MB))
        assert await reader.has([key(0)]) == [True]
    present = await reader.has([key(number) for number in range(20)])
    assert present[19]
    assert CAPACITY_MB - 1 <= sum(present) <= CAPACITY_MB


@bounds_itself
async def test_an_oversized_entry_is_refused_and_evicts_nothing(pair):
    writer, reader = pair
    await writer.push(key(1), b"small")
    with pytest.raises(EcError, match="exceeds"):
        await writer.push(key(2), bytes(CAPACITY_MB * MB + 1))
    assert await reader.has([key(1), key(2)]) == [True, False]


async def test_a_lost_shard_loses_only_its_share():
    keys = [key(number) for number in range(40)]
    async with store() as kept:
        async with store() as lost:
            shards = [kept.address, lost.address]
            connector = open_connector("store://", lambda: shards)
            for mm_hash in keys:
                await connector.push(mm_hash, b"entry")
        assert 0 < sum(await connector.has(keys)) == kept.load().entries < len(keys)
        shards.pop()
        assert sum(await connector.has(keys)) == kept.load().entries
    assert await connector.pull(keys[0]) is None
    with pytest.raises(EcError, match="the store at"):
        await connector.push(keys[0], b"entry")
    await connector.close()


@pytest.mark.parametrize("choice", CHOICES)
async def test_large_entries_move_by_the_transport_and_leave_nothing_held(choice):
    async with store(choice) as service, store_client(service, choice) as client:
        for entry in (b"small", os.urandom(MB)):
            assert not used(service.transports) | used(client.transports)
            await client.push(key(1), entry)
            assert await client.pull(key(1)) == entry
        assert used(service.transports) == used(client.transports) == {choice}
        await client.push(key(1), b"small")
        while service.entries.arena.free_bytes < (CAPACITY_MB - 0.5) * MB:
            await asyncio.sleep(0.01)
        assert client.heap.reserve(64 * MB)


async def test_entries_go_in_chunks_when_no_transport_works():
    async def fail(*_):
        raise TransportError("no route")

    async with store() as service, store_client(service) as client:
        service.transports.read = client.transports.read = fail
        await client.push(key(1), entry := os.urandom(3 * MB))
        assert await client.pull(key(1)) == entry


async def test_an_entry_that_is_evicted_while_it_is_read_arrives_whole():
    async with store() as service, store_client(service) as client:

        async def evict_then_read(*arguments, real=client.transports.read):
            for number in range(2, 12):
                await client.push(key(number), bytes(MB))
            await real(*arguments)

        await client.push(key(1), entry := os.urandom(MB))
        client.transports.read = evict_then_read
        assert await client.pull(key(1)) == entry
        assert await client.has([key(1)]) == [False]


async def test_eviction_spares_other_files(tmp_path):
    (tmp_path / "notes.entry").write_bytes(bytes(2 * MB))
    connector = open_connector(f"file://{tmp_path}?max_mb=1", list)
    for number in range(3):
        await connector.push(key(number), bytes(MB))
    assert {path.name for path in tmp_path.iterdir()} == {"notes.entry", f"{key(2).hex()}.entry"}


async def test_a_folder_that_is_deleted_is_made_again(tmp_path):
    connector = open_connector(f"file://{tmp_path}/a/store", list)
    await connector.push(key(0), b"old")
    shutil.rmtree(tmp_path / "a")
    assert await connector.has([key(0)]) == [False]
    await connector.push(key(1), b"new")
    assert await connector.pull(key(1)) == b"new"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_a_new_folder_and_its_entries_are_private(tmp_path):
    connector = open_connector(f"file://{tmp_path}/store", list)
    for _ in range(2):
        await connector.push(key(0), b"entry")
        [entry] = (tmp_path / "store").iterdir()
        assert (mode_of(entry.parent), mode_of(entry)) == (0o700, 0o600)
        shutil.rmtree(entry.parent)


@pytest.mark.parametrize(
    ("before", "has_other_files", "after", "entry_mode"),
    [
        (0o755, False, 0o700, 0o600),
        (0o755, True, 0o755, 0o600),
        (0o1777, False, 0o1777, 0o600),  # As /dev/shm is.
        (0o2775, False, 0o2770, 0o660),  # As a volume under fsGroup is.
    ],
)
async def test_an_existing_store_becomes_private_and_keeps_its_entries(
    tmp_path, before, has_other_files, after, entry_mode
):
    old = tmp_path / f"{key(0).hex()}.entry"
    notes = tmp_path / "notes"
    for path in (old, notes) if has_other_files else (old,):
        path.write_bytes(b"old")
        path.chmod(0o644)
    tmp_path.chmod(before)
    connector = open_connector(f"file://{tmp_path}", list)
    await connector.push(key(1), b"new")
    assert await connector.pull(key(0)) == b"old"
    assert [mode_of(path) for path in tmp_path.glob("*.entry")] == [entry_mode] * 2
    assert mode_of(tmp_path) == after
    assert not has_other_files or mode_of(notes) == 0o644


@pytest.mark.parametrize("name", ["IP:127.0.0.1", "DNS:other.test"])
async def test_valkeys_accepts_only_a_certificate_for_its_host(tmp_path, monkeypatch, name):
    [port] = free_ports(1)
    ca, cert, secret = Authority(tmp_path).issue(name)
    monkeypatch.setenv("SSL_CERT_FILE", ca)
    files = ("--tls-cert-file", cert, "--tls-key-file", secret)
    with valkey_server("--tls-port", port, "--tls-auth-clients", "no", *files):
        connector = open_connector(f"valkeys://127.0.0.1:{port}", list)
        if name == "IP:127.0.0.1":
            await connector.push(key(1), b"entry")
            assert await connector.pull(key(1)) == b"entry"
        else:
            with pytest.raises(EcError, match="certificate is not valid for"):
                await connector.push(key(1), b"entry")
        await connector.close()


async def test_valkey_is_bounded_by_the_server_and_by_a_lifetime(valkey_url):
    connector = open_connector(f"{valkey_url}?ttl_seconds=500", list)
    for number in range(100):
        await connector.push(key(number), bytes(MB))
    assert 0 < sum(await connector.has([key(number) for number in range(100)])) < 4 * CAPACITY_MB
    server = valkey.from_url(valkey_url)
    assert all(0 < server.ttl(name) <= 500 for name in server.keys()[:3])
    await connector.close()


async def test_a_valkey_that_is_down_or_refuses_looks_empty(monkeypatch):
    monkeypatch.setenv("TRIPTYCH_VALKEY_PASSWORD", "right")
    with valkey_server("--requirepass", "right") as url:
        good, bad = (open_connector(u, list) for u in (url, url.replace("//", "//:s3cret@")))
        await good.push(key(1), b"entry")
        assert await bad.has([key(1)]) == [False]
    for connector in (good, bad):
        assert (await connector.has([key(1)]), await connector.pull(key(1))) == ([False], None)
        with pytest.raises(EcError, match=r"Valkey at 127\.0\.0\.1") as raised:
            await connector.push(key(1), b"entry")
        assert "s3cret" not in str(raised.value)
        await connector.close()


def test_a_plug_in_is_found_by_its_scheme(tmp_path, monkeypatch):
    (tmp_path / "shelf.py").write_text("def make(url):\n    return 1 / len(url[8:]), url")
    (info := tmp_path / "shelf-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shelf\nVersion: 1")
    (info / "entry_points.txt").write_text("[triptych.ec_connectors]\nshelf = shelf:make")
    monkeypatch.syspath_prepend(tmp_path)
    assert open_connector("shelf://a", list) == (1, "shelf://a")
    with pytest.raises(EcError, match="plug-in for shelf:// failed: ZeroDivisionError"):
        open_connector("shelf://", list)
    with pytest.raises(EcError, match="shelf://"):
        open_connector("shlef://", list)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret@x",
        *("file://relative/x", "file:///x?max_mb=0", "file:///x?a=1"),
        *("valkey://", "valkey://:s3cret@x:port", "valkey://x/db", "valkey://x?ttl_seconds=0"),
    ],
)
def test_a_bad_url_gets_the_right_form_and_keeps_its_password(url):
    with pytest.raises(EcError, match=r"FOLDER|HOST") as raised:
        open_connector(url, list)
    assert "s3cret" not in str(raised.value)
