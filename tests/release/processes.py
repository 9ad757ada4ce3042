"""The `triptych` command, and clusters that it serves."""

import contextlib
import os
from dataclasses import dataclass

import grpc
import httpx
from typer.testing import CliRunner

from support import processes
from triptych import Client
from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.services.cli.main import app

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


@contextlib.contextmanager
def served(*arguments, **variables):
    with (
        processes.served(*arguments, "--no-ray", env=environment(**variables)) as server,
        httpx.Client(base_url=server.url, headers=bearer(API_KEY), timeout=60) as http,
        Client(server.address, API_KEY) as client,
    ):
        yield Cluster(server.address, server.url, http, server.channel, client)
