"""The `triptych` command, and clusters that it serves."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import grpc
import httpx
from typer.testing import CliRunner

from triptych import Client
from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.services.cli.main import app

COMMAND = [sys.executable, "-c", "from triptych.services.cli.main import main; main()"]
MODEL, API_KEY, ADMIN_KEY = "tiny", "api-key", "admin-key"
KEYS = {"TRIPTYCH_API_KEY": API_KEY, "TRIPTYCH_ADMIN_KEY": ADMIN_KEY}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def environment(**variables):
    return os.environ | OFFLINE | KEYS | {name: str(value) for name, value in variables.items()}


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def triptych(*arguments):
    """What a command prints. It runs in this process, which spares it the imports."""
    result = CliRunner().invoke(app, [*map(str, arguments)], env=KEYS | {"COLUMNS": "200"})
    assert result.exit_code == 0, f"{result.exception}\n{result.output}"
    return result.stdout


@dataclass
class Cluster:
    address: str
    url: str
    http: httpx.Client
    channel: grpc.Channel
    client: Client

    def status(self):
        stub = admin_pb2_grpc.AdminStub(self.channel)
        return stub.Status(admin_pb2.StatusRequest(), metadata=bearer(ADMIN_KEY), timeout=60)


def port_flags():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return {"--grpc-port": a.getsockname()[1], "--http-port": b.getsockname()[1]}


def serve_command(ports, *arguments):
    flags = [f"{flag}={port}" for flag, port in ports.items()]
    return [*COMMAND, "serve", "--no-ray", *flags, *map(str, arguments)]


@contextlib.contextmanager
def served(log, *arguments, **variables):
    ports = port_flags()
    address, url = f"127.0.0.1:{ports['--grpc-port']}", f"http://127.0.0.1:{ports['--http-port']}"
    with log.open("w") as output:
        process = subprocess.Popen(
            serve_command(ports, *arguments),
            stdout=output,
            stderr=output,
            env=environment(**variables),
        )
    try:
        with httpx.Client(
            base_url=url, headers=bearer(API_KEY), timeout=60, trust_env=False
        ) as http:
            deadline = time.monotonic() + 300
            while not _is_ready(http):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            with (
                grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
                Client(address, API_KEY) as client,
            ):
                yield Cluster(address, url, http, channel, client)
    finally:
        process.kill()  # The replicas are its threads, and nothing of theirs is worth draining.
        process.wait()


def _is_ready(http):
    try:
        return http.get("/health/ready").is_success
    except httpx.TransportError:
        return False
