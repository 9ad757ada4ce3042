"""Two servers on one host, and the addresses by which commands reach them."""

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from support.processes import background, free_ports, wait_until_ready
from triptych.runners.interface.errors import SetupError
from triptych.services.cli.connection import grpc_address
from triptych.services.cli.main import app
from triptych.services.cli.ports import claiming_grpc_port
from triptych.services.config.validation import parse_config


@pytest.mark.slow
def test_two_servers_that_differ_only_in_port_are_each_reached_by_url(text_model):
    """They start together, so neither has bound its gRPC port when the other chooses."""
    ports = dict(zip(("alpha", "omega"), free_ports(2), strict=True))
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, port in ports.items():
            flags = ("--no-ray", "--port", port, "--served-model-name", name, f"{name}-too")
            processes[name] = stack.enter_context(background("serve", text_model, *flags))
        for name, port in ports.items():
            wait_until_ready(processes[name], port)
            for url in (f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port}/v1"):
                assert name in CliRunner().invoke(app, ["status", "--address", url]).stdout
        assert grpc_address(f"127.0.0.1:{port}/v1/") == grpc_address(url)
        result = CliRunner().invoke(app, ["status", "--address", f"127.0.0.1:{port}"])
        assert "put http:// first" in str(result.exception)


def test_only_a_port_that_was_not_named_moves():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = parse_config({"model": "a/b", "grpc_port": port, "http_port": 0})
        with (
            claiming_grpc_port(config, may_move=True) as one,
            claiming_grpc_port(config, may_move=True) as other,
            claiming_grpc_port(config, may_move=False) as named,
        ):
            assert named.grpc_port == port < one.grpc_port < other.grpc_port


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        (b'{"grpc_port": 7, "http_port": 8}', "is forwarded to a gateway whose own gRPC port is 7"),
        (b'{"version": "0.32.0"}', "does not name a gRPC port"),
        (b"<html>", "does not name a gRPC port"),
    ],
)
def test_a_url_that_gives_no_port_says_which_address_is_needed(version, cause):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + version)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://user:secret@127.0.0.1:{server.server_port}/v1"
        with pytest.raises(SetupError, match=f"{cause}; give --address") as raised:
            grpc_address(url)
    assert "secret" not in str(raised.value)
    with pytest.raises(SetupError, match="no gateway answers at http://127"):
        grpc_address(url)


def test_a_grpc_address_stays_as_it_is():
    for address in ("host:1", "[::1]:1", "grpcs://host:1", "dns:///host:1", "dns://a:53/host:1"):
        assert grpc_address(address) == address
