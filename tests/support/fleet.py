"""A cluster of `triptych run` processes, each behind a relay that can cut it off."""

import asyncio
import contextlib
import functools
import threading

import psutil
import yaml

from support.cluster import Client, eventually
from support.processes import background, free_ports, wait_until_ready


class Relay:
    """While it is cut, connections are accepted and nothing passes, as with a pulled cable."""

    def __init__(self, loop, target):
        self._loop, self._target, self._passing = loop, target, asyncio.Event()
        self._passing.set()
        self._writers = set()
        starting = asyncio.start_server(self._serve, "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(starting, loop).result()
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            await self._passing.wait()
            back, onward = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(self._copy(reader, onward), self._copy(back, writer))

    async def _copy(self, reader, writer):
        self._writers.add(writer)  # Or the task could be collected while it waits.
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await self._passing.wait()
                writer.write(data)
                await writer.drain()
            await self._passing.wait()
        self._writers.discard(writer)

    def cut(self):
        self._loop.call_soon_threadsafe(self._passing.clear)

    def mend(self):
        self._loop.call_soon_threadsafe(self._passing.set)


@contextlib.contextmanager
def relays():
    """Yields a function that opens a relay to a port."""
    runner, done = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
    loop = runner.get_loop()

    def run():
        with runner:  # On leaving, it cancels the relays' tasks.
            runner.run(done.wait())

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield functools.partial(Relay, loop)
    finally:
        loop.call_soon_threadsafe(done.set)
        thread.join()


class Node:
    def __init__(self, stack, role, port, relay):
        self._stack, self.role, self.port, self.relay = stack, role, port, relay
        self.address = relay.address if relay else f"127.0.0.1:{port}"

    def start(self, *arguments):
        self._arguments = arguments or self._arguments
        own = ("--grpc-port", self.port, "--advertise", self.address)
        self.process = self._stack.enter_context(
            background("run", self.role, *self._arguments, *own)
        )

    def wait(self):
        eventually(lambda: "Ready" in self.process.output() or self.process.poll(), 120)
        assert self.process.poll() is None


@contextlib.contextmanager
def fleet(model, folder, roles, relayed=False, gateways=1, **settings):
    """Yields a client of the last gateway. Its `nodes` end with the gateways, which each have a
    `client` that goes past any relay."""
    own = {"version": 1, "model": str(model), "precision": "float32", "log_requests": False}
    (config := folder / "fleet.yaml").write_text(
        yaml.safe_dump(own | {"drain_seconds": 5} | settings)
    )
    with relays() as relay_to, contextlib.ExitStack() as stack:
        roles = [*roles, *["gateway"] * gateways]
        ports = free_ports(len(roles) + gateways)
        nodes = [
            Node(stack, role, port, relay_to(port) if relayed else None)
            for role, port in zip(roles, ports, strict=False)
        ]
        common = ["--config", config, *(f"--store={n.address}" for n in nodes if n.role == "store")]
        workers = nodes[:-gateways]
        for node in workers:
            node.start(*common)
        peers = [f"--peer={node.address}" for node in workers if node.role != "store"]
        for node, http_port in zip(nodes[-gateways:], ports[-gateways:], strict=True):
            node.start(*common, *peers, "--http-port", http_port)
            node.client = Client(f"127.0.0.1:{node.port}", http_port)
            stack.enter_context(node.client.channel)
        for node, http_port in zip(nodes[-gateways:], ports[-gateways:], strict=True):
            wait_until_ready(node.process, http_port)
        client = nodes[-1].client
        client.nodes = nodes
        eventually(lambda: all(r.state == "ready" for r in client.status().replicas), 120)
        yield client


def cap_memory(cluster, extra_mb):
    """Each process gets this much beyond what it has. Past that, its allocations fail."""
    for node in cluster.nodes:
        process = psutil.Process(node.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (extra_mb << 20),) * 2)


def memory_mb(cluster, field="VmRSS"):
    """By role. VmHWM is the peak."""

    def read(pid):
        with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) >> 10 for line in status if line.startswith(field))

    return {node.role: read(node.process.pid) for node in cluster.nodes}
