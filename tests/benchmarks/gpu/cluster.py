"""A cluster of `triptych run` processes on one GPU, which needs neither Ray nor an install."""

import contextlib
import os
import sys

import torch
import yaml

from support.cluster import Client, eventually
from support.processes import ROOT, background, free_ports

MAIN = "from triptych.services.cli.main import main; main()"
# An encoder's trial run is left out, since its picture would take the interpreter many minutes.
STAND_IN = """
import pytest, support.gpus
from triptych.runners.execution.encoder_runner import EncoderRunner
support.gpus.stand_in(pytest.MonkeyPatch())
EncoderRunner.measure = lambda _: 1.0
"""
START_SECONDS = 400


@contextlib.contextmanager
def cluster_of(model, scale, encoders=0, with_encoder=False, **settings):
    """Yields a client of one LM replica, so many encoders, and a gateway."""
    torch.cuda.empty_cache()  # The replicas need what this process has finished with.
    config = {
        "version": 1,
        "model": str(model),
        "served_model_name": "random",
        "precision": scale.precision,
        "context_length": scale.context_length,
        "max_sequences": max(scale.streams),
        "speculate": "off",  # Random weights repeat themselves, which drafts would flatter.
        "log_requests": False,
        "drain_seconds": 1,
    }
    if scale.stand_in:  # The interpreter is slow.
        config |= {"prefill_tokens": 16, "stall_seconds": 600, "silence_seconds": 600}
    (path := model / "cluster.yaml").write_text(yaml.safe_dump(config | settings))
    paths = [str(ROOT / "deploy/pkg"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    store, gateway, http, *ports = free_ports(4 + encoders)
    processes, common = [], ["--config", path]

    def start(role, port, *flags):
        code = STAND_IN * (scale.stand_in and "gpu" in flags) + MAIN
        arguments = "-c", code, "run", role, "--grpc-port", port, *common, *flags
        process = background(*arguments, command=sys.executable, env=environment)
        processes.append(stack.enter_context(process))

    def all_ready():
        assert all(process.poll() is None for process in processes), "a replica has exited"
        return all("Ready" in process.output() for process in processes)

    with contextlib.ExitStack() as stack:
        if encoders or with_encoder:
            start("store", store)
            common.append(f"--store=127.0.0.1:{store}")
        start("lm", ports[0], "--device", "gpu", *["--with-encoder"] * with_encoder)
        for port in ports[1:]:
            start("encoder", port, "--device", "gpu")
        peers = (f"--peer=127.0.0.1:{port}" for port in ports)
        start("gateway", gateway, "--http-port", http, *peers)
        eventually(all_ready, START_SECONDS)
        client = Client(f"127.0.0.1:{gateway}", http)
        with client.channel:
            eventually(lambda: all(r.state == "ready" for r in client.status().replicas))
            yield client
