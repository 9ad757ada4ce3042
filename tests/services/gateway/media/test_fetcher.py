"""The guards on media URLs. Every name here is resolved by the test, to its own server."""

import http.server
import ipaddress
import os
import ssl
import threading

import pytest

from support.certificates import make_certificate
from support.cluster import question, tokens_of
from support.tiny import picture, to_bytes
from triptych.services.config.settings import Limits, Settings
from triptych.services.gateway.media import fetcher
from triptych.services.gateway.request.admission import AdmissionControl
from triptych.services.gateway.request.errors import RequestError
from triptych.services.media.errors import MediaError

PUBLIC, PRIVATE = "127.0.0.2", "127.0.0.1"  # The first only stands in for a public address.
is_public = fetcher.is_public


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.visits.append((self.connection.getsockname()[0], self.headers["host"], self.path))
        moves = {
            "/moved": "/file",
            "/loop": "/loop",
            "/away": f"http://inner.test:{site.port}/file",
        }
        moves["/local"] = f"file://{__file__}"
        self.send_response(302 if self.path in moves else 404 if self.path == "/none" else 200)
        self.send_header("Location", moves.get(self.path, ""))
        if self.path == "/declared":
            self.send_header("Content-Length", "9999999999")
        self.end_headers()
        if self.path == "/slow":
            site.closing.wait()
        self.wfile.write(bytes(3 << 20) if self.path == "/large" else site.file)


@pytest.fixture
def site(monkeypatch):
    """One port on both addresses."""
    first = http.server.ThreadingHTTPServer((PRIVATE, 0), Handler)
    second = http.server.ThreadingHTTPServer((PUBLIC, first.server_port), Handler)
    names = {"site.test": [[PUBLIC]], "inner.test": [[PRIVATE]], "both.test": [[PRIVATE, PUBLIC]]}
    names |= {"rebinds.test": [[PUBLIC], [PRIVATE]], PRIVATE: [[PRIVATE]]}

    async def resolve(name):
        answers = names[name]
        return list(map(ipaddress.ip_address, answers.pop(0) if answers[1:] else answers[0]))

    monkeypatch.setattr(fetcher, "resolve", resolve)
    monkeypatch.setattr(fetcher, "is_public", lambda address: str(address) == PUBLIC)
    shared = {
        "visits": [],
        "port": first.server_port,
        "file": b"file",
        "closing": threading.Event(),
    }
    for server in (first, second):
        vars(server).update(shared, handle_error=lambda *_: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    first.public = second
    yield first
    shared["closing"].set()
    for server in (first, second):
        server.shutdown()
        server.server_close()


async def fetch(url, **settings):
    limits = Limits(request_mb=2, fetch_seconds=1 if url.endswith("slow") else 60)
    with AdmissionControl(limits).enter() as ticket:
        return await fetcher.UrlFetcher(Settings(model="", limits=limits, **settings)).fetch(
            url, ticket
        )


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "ff02::1",
        "::ffff:10.0.0.1",
        "::10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ],
)
def test_what_is_not_public(address):
    assert not is_public(ipaddress.ip_address(address))


def test_what_is_public():
    assert all(
        is_public(ipaddress.ip_address(a)) for a in ("11.0.0.1", "2600::1", "64:ff9b::b00:1")
    )


@pytest.mark.parametrize("name", ["site.test", "both.test", "rebinds.test"])
async def test_it_connects_to_the_address_that_it_checked(site, name):
    assert await fetch(f"http://{name}:{site.port}/file") == b"file"
    assert site.visits == [(PUBLIC, f"{name}:{site.port}", "/file")]


@pytest.mark.parametrize(
    "where", ["inner.test/file", "127.0.0.1/file", "site.test/away", "rebinds.test/moved"]
)
async def test_a_private_address_is_never_reached(site, where):
    with pytest.raises(MediaError, match="has no public address"):
        await fetch("http://" + where.replace("/", f":{site.port}/"))
    assert PRIVATE not in [address for address, _, _ in site.visits]


async def test_the_operator_can_allow_a_host_or_only_those(site):
    for allowed in ("INNER.test", "127.0.0.0/31"):
        only = {"allow_media_hosts": [allowed], "allow_public_media": False}
        assert await fetch(f"http://inner.test:{site.port}/moved", **only) == b"file"
        with pytest.raises(MediaError, match="is not allowed"):
            await fetch(f"http://site.test:{site.port}/file", **only)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("loop", "redirects more than 3"),
        ("none", "404"),
        ("large", "larger than 2 MiB"),
        ("declared", "larger than 2 MiB"),
        ("slow", "took over 1 s"),
        ("local", "must start with"),
    ],
)
async def test_a_fetch_is_bounded(site, path, cause):
    with pytest.raises((MediaError, RequestError), match=cause):
        await fetch(f"http://site.test:{site.port}/{path}")


async def test_a_certificate_is_checked_against_the_name(site, tmp_path, monkeypatch):
    cert, key = make_certificate(tmp_path, "DNS:site.test")
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
    accept = site.public.get_request
    site.public.get_request = lambda: (context.wrap_socket(accept()[0], True), None)
    monkeypatch.setattr(Handler, "log_message", lambda *_: None)
    monkeypatch.setenv("SSL_CERT_FILE", cert)
    assert await fetch(f"https://site.test:{site.port}/file") == b"file"
    with pytest.raises(MediaError, match="mismatch"):
        await fetch(f"https://both.test:{site.port}/file")


async def test_only_regular_files_in_the_allowed_folder_are_read(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "a b%41").write_bytes(b"file")
    (tmp_path / "media-secret").write_bytes(b"secret")
    (folder / "link").symlink_to(tmp_path / "media-secret")
    os.mkfifo(folder / "pipe")
    assert await fetch((folder / "a b%41").as_uri(), media_folder=str(folder)) == b"file"
    with pytest.raises(MediaError, match="file: URLs are off"):
        await fetch((folder / "a b%41").as_uri())
    for name in (
        "-secret",
        "/../media-secret",
        "/%2e%2e/media-secret",
        "/link",
        "/pipe",
        "/none",
        "",
    ):
        with pytest.raises(MediaError, match="no such file"):
            await fetch(folder.as_uri() + name, media_folder=str(folder))


def test_a_urls_content_decides_the_answer(site, cluster):
    request = question("What?", b"")
    request.messages[0].content[1].image.url = f"http://{PRIVATE}:{site.port}/file"
    for seed in (70, 71):
        site.file = to_bytes(picture(seed))
        expected = cluster.generate(question("What?", picture(seed)))
        assert tokens_of(cluster.generate(request)) == tokens_of(expected)
