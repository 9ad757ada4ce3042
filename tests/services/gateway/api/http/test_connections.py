"""Connections that send nothing, and failures that no handler expects."""

import contextlib
import resource
import socket
from urllib.parse import urlsplit

import grpc
import httpx
import pytest

from support.cluster import local_cluster, question, tokens_of
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http import server as http_server

REQUEST = b"GET /version HTTP/1.1\r\nhost: localhost\r\n\r\n"


def test_silent_connections_are_closed_and_the_file_limit_is_raised(text_model, monkeypatch):
    monkeypatch.setattr(http_server, "KEEP_ALIVE_SECONDS", 1)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    with (
        local_cluster(text_model, "epd", limits={"client_seconds": 1}) as cluster,
        contextlib.ExitStack() as stack,
    ):
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)
        http, rpc = urlsplit(cluster.url).port, int(cluster.address.rpartition(":")[2])
        openings = [(http, b""), (http, REQUEST[:20]), (http, REQUEST), (rpc, b"")]
        sockets = []
        for port, opening in openings:
            sockets.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)))
            sockets[-1].sendall(opening)
        assert sockets[2].recv(4096).startswith(b"HTTP/1.1 200")
        sockets[2].sendall(REQUEST[:20])  # This stops uvicorn's own timer.
        for connection in sockets:
            with contextlib.suppress(ConnectionResetError):
                while connection.recv(4096):  # It raises if the server leaves it open.
                    pass
        assert len(tokens_of(cluster.generate(question("Still there?")))) == 12


def test_an_unexpected_failure_has_our_shape_and_keeps_its_text_to_itself(cluster, monkeypatch):
    async def fail():
        raise RuntimeError("secret")

    monkeypatch.setattr(cluster.service("gateway").gateway.model, "full_info", fail)
    response = httpx.get(f"{cluster.url}/v1/models")
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal")
    with pytest.raises(grpc.RpcError) as caught:
        cluster.inference.GetModelInfo(api.GetModelInfoRequest())
    assert caught.value.code() == grpc.StatusCode.INTERNAL
    assert "secret" not in response.text + caught.value.details()


@pytest.mark.parametrize(
    "path, body",
    [
        ("/v1/chat/completions", r'{"messages": [{"role": "\ud800", "content": "a"}]}'),
        ("/v1/chat/completions", r'{"messages": [], "\ud800": 1, "model": "\ud800"}'),
        ("/v1/load_lora_adapter", r'{"lora_name": "a", "lora_path": "/\ud800"}'),
        ("/v1/load_lora_adapter", r'{"lora_name": "a", "lora_path": "/\u0000"}'),
    ],
)
def test_an_error_that_quotes_odd_text_has_our_shape(cluster, path, body):
    response = httpx.post(cluster.url + path, content=body)
    assert response.status_code == 400 and response.json()["error"]["message"]
