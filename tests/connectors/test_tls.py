"""Mutual TLS: its files, and each link that connectors make."""

import asyncio
import contextlib
import socket
import ssl
from pathlib import Path

import numpy as np
import pytest

from support.certificates import P256, Authority, outsider, overwrite
from support.processes import free_ports, valkey_server
from support.transports import CONFIG, config_with, endpoint, random_bytes, used
from triptych.connectors import tls
from triptych.connectors.ec import EcError, open_connector
from triptych.connectors.tls import MutualTls, TlsError
from triptych.connectors.transports import nixl, sockets
from triptych.connectors.transports.interface import HostMemory, Region, TransportError
from triptych.services.store.service import StoreService

SOURCE = random_bytes(1 << 20)
NETWORK_TRANSPORTS = pytest.mark.parametrize("name", ["tcp", "grpc"])


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def files(authority):
    return authority.issue()


@pytest.fixture
def prompt_reload(monkeypatch):
    monkeypatch.setattr(tls, "RELOAD_SECONDS", 0)


@pytest.mark.parametrize("part", ["ca", "cert", "key"])
def test_a_file_that_cannot_be_used_is_named(files, tmp_path, part):
    (empty := tmp_path / "empty").touch()
    (junk := tmp_path / "junk").write_bytes(b"\xff junk")
    causes = {tmp_path / "missing": "No such file", tmp_path: "Is a directory"}
    for path, cause in (causes | {empty: "PEM", junk: "PEM"}).items():
        with pytest.raises(TlsError, match=f"^(cannot read )?{path}[: ].*{cause}"):
            MutualTls(files._replace(**{part: str(path)}))


@pytest.mark.parametrize(
    ("options", "part", "cause"),
    [
        ({"days": -1}, "cert", "certificate has expired"),
        ({"names": "IP:127.0.0.1"}, "cert", "not valid for 'triptych'"),
        ({"uses": "serverAuth"}, "cert", "certificate purpose"),
        ({"uses": "clientAuth"}, "cert", "certificate purpose"),
        ({"key": "rsa:1024"}, "cert", "too short a key"),
        ({"key": "ed25519"}, "key", "RSA or P-256 or P-384"),
        ({"key": P256.replace("256", "521")}, "key", "RSA or P-256 or P-384"),
    ],
)
def test_a_certificate_that_peers_would_refuse_is_named(authority, options, part, cause):
    files = authority.issue(**options)
    with pytest.raises(TlsError, match=f"^{getattr(files, part)} .*{cause}"):
        MutualTls(files)


def test_files_that_do_not_belong_together_are_named(files, tmp_path):
    other = Authority(tmp_path).issue()
    with pytest.raises(TlsError, match=f"{other.key} is not the .* key of {files.cert}"):
        MutualTls(files._replace(key=other.key))
    with pytest.raises(TlsError, match=f"{files.cert} does not verify against {other.ca}"):
        MutualTls(files._replace(ca=other.ca))


def offer_by(exporter, name):
    """An offer of SOURCE that names one transport, so that nothing can fall back."""
    offer = exporter.export(HostMemory(SOURCE))
    for other in set(offer.descriptors) - {name}:
        del offer.descriptors[other]
    return offer


async def read_whole(offer, config):
    """Returns the name of the transport that served."""
    async with endpoint("auto", config) as reader:
        target = HostMemory(np.zeros_like(SOURCE))
        await reader.read(offer, target, [Region(0, 0, len(SOURCE))], "kv")
        assert np.array_equal(target.host, SOURCE)
        [name] = used(reader)
        return name


@pytest.mark.parametrize("key", ["rsa:2048", P256.replace("256", "384")])
async def test_grpc_takes_the_other_kinds_of_key(authority, key):
    config = config_with(authority.issue(key=key))
    async with endpoint("tcp", config) as exporter:
        assert await read_whole(offer_by(exporter, "grpc"), config) == "grpc"


@contextlib.asynccontextmanager
async def recording_relay(port):
    """Yields its own port, and all the bytes that have passed through it."""
    seen = bytearray()

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                seen.extend(data)
                writer.write(data)

    async def serve(reader, writer):
        back, onward = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, onward), copy(back, writer))

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        yield server.sockets[0].getsockname()[1], seen


@NETWORK_TRANSPORTS
@pytest.mark.parametrize("secure", [False, True])
async def test_the_wire_shows_data_and_secrets_only_without_tls(files, name, secure):
    config = config_with(files if secure else None)
    async with endpoint("tcp", config) as exporter:
        offer = offer_by(exporter, name)
        port = offer.descriptors["tcp"] if name == "tcp" else offer.address.rpartition(":")[2]
        async with recording_relay(int(port)) as (relayed, seen):
            offer.address, offer.descriptors[name] = f"127.0.0.1:{relayed}", b"%d" % relayed
            await read_whole(offer, config)
    secrets = [offer.key, SOURCE[:64].tobytes(), *[CONFIG.token.encode()] * (name == "grpc")]
    assert len(seen) > len(SOURCE)
    assert [secret in seen for secret in secrets] == [not secure] * len(secrets)


@NETWORK_TRANSPORTS
async def test_the_key_and_the_token_are_not_enough(files, tmp_path, name):
    async with endpoint("tcp", config_with(files)) as exporter:
        offer = offer_by(exporter, name)
        for config in (CONFIG, config_with(outsider(files, tmp_path))):
            with pytest.raises(TransportError):
                await read_whole(offer, config)
        assert await read_whole(offer, config_with(files)) == name


@NETWORK_TRANSPORTS
async def test_a_reader_takes_nothing_from_an_outsider(files, tmp_path, name):
    for config in (CONFIG, config_with(outsider(files, tmp_path))):
        async with endpoint("tcp", config) as exporter:
            with pytest.raises(TransportError):
                await read_whole(offer_by(exporter, name), config_with(files))


async def test_the_tcp_port_needs_a_certificate(files):
    def first_byte(context):
        plain = socket.create_connection(("127.0.0.1", int(offer.descriptors["tcp"])))
        with context.wrap_socket(plain, server_hostname="triptych") as connection:
            connection.sendall(offer.key + sockets.REQUEST.pack(0, 1, 0))
            return connection.recv(1)

    async with endpoint("tcp", config_with(files)) as exporter:
        offer, context = offer_by(exporter, "tcp"), ssl.create_default_context(cafile=files.ca)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            first_byte(context)
        context.load_cert_chain(files.cert, files.key)
        assert first_byte(context) == SOURCE[:1].tobytes()


async def test_hosts_with_rdma_neither_offer_nixl_nor_take_it(files, monkeypatch):
    monkeypatch.setattr(nixl, "is_installed", lambda: True)
    monkeypatch.setattr(nixl, "_has_rdma", lambda: True)
    calls = []
    for method in ("export", "connect"):
        monkeypatch.setattr(nixl.NixlTransport, method, lambda *given: calls.append(given))
    async with endpoint("auto", config := config_with(files)) as exporter:
        offer = exporter.export(HostMemory(SOURCE))
        assert await read_whole(offer, config) == "shm"
        offer.descriptors.update(shm=b"\0triptych-of-another-host", nixl=b"")
        assert await read_whole(offer, config) == "tcp"
    assert not calls


@NETWORK_TRANSPORTS
async def test_a_running_exporter_takes_on_new_files(files, tmp_path, prompt_reload, name):
    new = Authority(tmp_path).issue()
    async with endpoint("tcp", config_with(files)) as exporter:
        offer = offer_by(exporter, name)
        with pytest.raises(TransportError):
            await read_whole(offer, config_with(new))
        overwrite(files, new)
        assert await read_whole(offer, config_with(new)) == name


async def test_a_running_client_takes_on_new_files(files, tmp_path, prompt_reload):
    async def serve(transports, server):
        await StoreService(1 << 20, transports).start(server)

    new = Authority(tmp_path).issue()
    async with endpoint("tcp", config_with(new), serve) as store:
        connector = open_connector("store://", lambda: [store.address], config_with(files))
        with pytest.raises(EcError):
            await connector.push(bytes(32), b"entry")
        overwrite(files, new)
        await connector.push(bytes(32), b"entry")
        assert await connector.pull(bytes(32)) == b"entry"
        await connector.close()


def test_a_half_written_renewal_leaves_the_earlier_files_in_use(
    authority, files, prompt_reload, caplog
):
    mutual, new = MutualTls(files), authority.issue()
    before = mutual.current()
    Path(files.cert).write_text(Path(new.cert).read_text())
    assert mutual.current() is mutual.current() is before
    assert caplog.text.count(f"{files.key} is not the") == 1
    overwrite(files, new)
    assert mutual.current() is mutual.current() is not before


async def test_valkey_and_the_cluster_check_each_other(authority, files, tmp_path):
    async def round_trip(host, own_files):
        connector = open_connector(f"valkeys://{host}:{port}", list, config_with(own_files))
        try:
            await connector.push(bytes(32), SOURCE.tobytes())
            return await connector.pull(bytes(32))
        finally:
            await connector.close()

    [port], (ca, cert, key) = free_ports(1), authority.issue("IP:127.0.0.1")
    own = ("--tls-ca-cert-file", ca, "--tls-cert-file", cert, "--tls-key-file", key)
    with valkey_server("--tls-port", port, *own):
        assert await round_trip("127.0.0.1", files) == SOURCE.tobytes()
        with pytest.raises(EcError, match="not valid for 'localhost'"):
            await round_trip("localhost", files)
        with pytest.raises(EcError, match="CERTIFICATE_VERIFY_FAILED"):
            await round_trip("127.0.0.1", Authority(tmp_path).issue())
        with pytest.raises(EcError):
            await round_trip("127.0.0.1", outsider(files, tmp_path))
