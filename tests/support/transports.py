"""Transports behind real gRPC servers, in this process or in one of their own."""

import asyncio
import contextlib
import dataclasses
import multiprocessing

import numpy as np
import pytest

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.tls import MutualTls
from triptych.connectors.transports import nixl
from triptych.connectors.transports.interface import HostMemory
from triptych.connectors.transports.selection import Transports
from triptych.protos.internal.transport_pb2 import MemoryOffer
from triptych.services.runtime.server import internal_server

CONFIG = ChannelConfig("the cluster token", silence_seconds=2)
NEEDS_NIXL = pytest.mark.skipif(not nixl.is_installed(), reason="NIXL is not installed")
CHOICES = ["shm", "tcp", pytest.param("nixl", marks=NEEDS_NIXL)]


def config_with(tls):
    """`tls` is TlsFiles, or None for clear text."""
    return dataclasses.replace(CONFIG, tls=tls and MutualTls(tls))


def random_bytes(size):
    return np.random.default_rng(size).integers(1, 256, size, np.uint8)


@contextlib.asynccontextmanager
async def endpoint(choice="auto", config=CONFIG, add_services=None):
    """A replica's transports. `add_services` is awaited with them and the server."""
    server = internal_server(config)
    address = f"127.0.0.1:{config.add_port(server, '127.0.0.1:0')}"
    transports = Transports(choice, "127.0.0.1", address, config)
    transports.add_to_server(server)
    if add_services:
        await add_services(transports, server)
    await server.start()
    try:
        yield transports
    finally:
        await server.stop(None)
        transports.close()


def used(transports):
    return {status.transport for status in transports.status()}


def host_memory(size):
    return HostMemory(random_bytes(size))


def gpu_memory(size):
    import torch

    from triptych.connectors.transports.pools import PoolMemory
    from triptych.runners.execution.page_pools import LocalPagePool

    pages = torch.from_numpy(random_bytes(size)).cuda().view(torch.bfloat16).view(-1, 1 << 15)
    torch.cuda.synchronize()
    return PoolMemory(LocalPagePool(pages), pages.dtype)


def _export(choice, size, make_memory, tls, pipe):
    async def serve():
        async with endpoint(choice, config_with(tls)) as transports:
            pipe.send_bytes(transports.export(make_memory(size)).SerializeToString())
            await asyncio.to_thread(pipe.poll, None)

    asyncio.run(serve())


@contextlib.contextmanager
def exporter_process(choice, size, make_memory=host_memory, tls=None):
    """Yields the process, and its offer of `random_bytes(size)`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_export, args=[choice, size, make_memory, tls, theirs])
    process.start()
    theirs.close()
    try:
        yield process, MemoryOffer.FromString(ours.recv_bytes())
    finally:
        process.kill()
        process.join()
