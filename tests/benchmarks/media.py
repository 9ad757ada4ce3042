"""A file's way to its first token, shown by Qwen-VL checkpoints with next to no arithmetic.

ARGS='--peer "COMMAND"' also measures another server, which the command starts with {model} as a
folder, "media" as its name and {port} on 127.0.0.1. `--only growth` and `--only encoders` measure
how the cost grows with the input, and the rate with the number of encoders.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import transformers

from benchmarks import media_inputs as inputs
from benchmarks.plumbing import peer_server
from support.processes import served

CLIENTS = 8
SMALL_FRAMES = {"mm_processor_kwargs": {"max_pixels": 256 * 28 * 28}}
HEADERS = {"content-type": "application/json"}


async def ask(http, body):
    began = time.perf_counter()
    async with http.post("/v1/chat/completions", data=body, headers=HEADERS) as response:
        assert response.ok, await response.text()
        await response.read()
    return time.perf_counter() - began


def cpu_seconds(process):
    """Of a process and all that it has started."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:2])
    return total


class Meter:
    """Runs workloads against one server, and times our own processes if it is ours."""

    def __init__(self, http, replicas=()):
        self.http = http
        self.processes = [(replica.role, psutil.Process(replica.pid)) for replica in replicas]
        self.gateway_seconds, self.all_seconds = 0, 0  # For each request of the last `rate`.

    def cpu(self):
        times = [(role, cpu_seconds(process)) for role, process in self.processes]
        return sum(t for role, t in times if role == "gateway"), sum(t for _, t in times)

    async def rate(self, bodies, clients=CLIENTS, warm=2 * CLIENTS):
        """Requests a second. The first `warm` are not timed."""

        async def client(left):
            while len(bodies) > left:
                await ask(self.http, bodies.pop())

        count = len(bodies) - warm
        await asyncio.gather(*(client(count) for _ in range(clients)))
        before, began = self.cpu(), time.perf_counter()
        await asyncio.gather(*(client(0) for _ in range(clients)))
        seconds = time.perf_counter() - began
        used = (
            (after - earlier) / count for after, earlier in zip(self.cpu(), before, strict=True)
        )
        self.gateway_seconds, self.all_seconds = used
        return count / seconds

    async def phone_photos_s(self):
        return await self.rate(list(map(inputs.body, inputs.photographs(56, (4032, 3024)))))

    async def web_photos_s(self):
        return await self.rate(list(map(inputs.body, inputs.photographs(176, (640, 480)))))

    async def screenshots_s(self):
        return await self.rate([inputs.body(inputs.screenshot()) for _ in range(64)])

    async def pdf_pages_s(self):
        return 4 * await self.rate([inputs.body(inputs.document(4)) for _ in range(32)])

    async def clips_s(self):
        bodies = [inputs.body(clip, **SMALL_FRAMES) for clip in inputs.clips(6, seconds=16)]
        return await self.rate(bodies, clients=2, warm=2)

    async def history_ms(self):
        known = [inputs.screenshot() for _ in range(12)]
        times = [await ask(self.http, inputs.body(*known)) for _ in range(10)]
        return 1e3 * statistics.median(times[1:])

    async def wide_ttft_ms(self):
        bodies = list(map(inputs.body, inputs.photographs(12, (1280, 720))))
        return 1e3 * statistics.median([await ask(self.http, body) for body in bodies][3:])

    async def wide_stall_ms(self):
        """The longest gap in a running stream while such a picture is answered."""
        bodies, arrivals = list(map(inputs.body, inputs.photographs(9, (1280, 720)))), []

        async def stream():
            body = inputs.body(max_tokens=8000, ignore_eos=True, stream=True, temperature=1)
            async with self.http.post("/v1/chat/completions", data=body, headers=HEADERS) as events:
                async for _ in events.content:
                    arrivals.append(time.perf_counter())

        streaming, gaps = asyncio.create_task(stream()), []
        await asyncio.sleep(1)
        for body in bodies:
            del arrivals[:-1]
            await ask(self.http, body)
            await asyncio.sleep(0.3)
            gaps.append(max(later - earlier for earlier, later in itertools.pairwise(arrivals)))
        streaming.cancel()
        return 1e3 * statistics.median(gaps)


WORKLOADS = {
    "narrow": [
        "phone_photos_s",
        "web_photos_s",
        "screenshots_s",
        "pdf_pages_s",
        "clips_s",
        "history_ms",
    ],
    "wide": ["wide_ttft_ms", "wide_stall_ms"],
}


def session(url):
    connector = aiohttp.TCPConnector(force_close=True)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(900))


async def measure(url, names, replicas=()):
    figures = {}
    async with session(url) as http:
        for name in names:
            meter = Meter(http, replicas)
            figures[name] = await getattr(meter, name)()
            line = f"{'ours' if replicas else 'peer'} {name}: {figures[name]:.4g}"
            if meter.all_seconds:
                share = meter.gateway_seconds / meter.all_seconds
                line += f"; the gateway takes {1e3 * meter.gateway_seconds:.1f} ms, or {share:.0%}"
            print(line)
    return figures


@contextlib.contextmanager
def ours(model, *flags, **options):
    with (
        contextlib.redirect_stdout(None),  # The cluster's log.
        served(model, "--served-model-name", "media", *flags, **options) as cluster,
        contextlib.redirect_stdout(sys.__stdout__),
    ):
        yield cluster


def compare(folder, peer_command, only):
    for shape, names in WORKLOADS.items():
        if not (names := [name for name in names if not only or name in only]):
            continue
        model = inputs.write_checkpoint(folder / shape, wide=shape == "wide")
        with ours(model, "--topology", "e-pd", "--precision", "auto") as cluster:
            own = asyncio.run(measure(cluster.url, names, cluster.status().replicas))
        if shape == "wide":
            print("With caches so small that their memory has all been written before:")
            config = {"version": 1, "store_mb": 128, "encoder_cache_tokens": 1024}
            (path := folder / "small.yaml").write_text(json.dumps(config | {"model": str(model)}))
            with ours(model, "--topology", "e-pd", "--config", path) as cluster:
                asyncio.run(measure(cluster.url, names, cluster.status().replicas))
        if peer_command:
            with peer_server(peer_command, model) as url:
                peer = asyncio.run(measure(url, [name for name in names if name != "pdf_pages_s"]))
            for name, figure in peer.items():
                ratio = own[name] / figure if name.endswith("_s") else figure / own[name]
                print(f"{name}, over the peer: {ratio:.2f}x")


async def growth(cluster):
    """The cluster's CPU time and its growth in memory, for an input and for ten times as much."""
    cases = {
        "scanned pages": lambda n: inputs.body(inputs.scan(n), **SMALL_FRAMES),
        "pictures": lambda n: inputs.body(*inputs.photographs(n, (1280, 720)), **SMALL_FRAMES),
        "seconds of video": lambda n: inputs.body(*inputs.clips(1, seconds=n), **SMALL_FRAMES),
    }
    async with session(cluster.url) as http:
        meter = Meter(http, cluster.status().replicas)
        for name, make in cases.items():
            seconds = []
            for count, repeats in ((10, 4), (100, 1)):
                await meter.rate([make(count) for _ in range(repeats + 1)], clients=1, warm=1)
                seconds.append(meter.all_seconds)
            encoder = dict(meter.processes)["encoder"]
            family = encoder, *encoder.children()
            memory = sum(member.memory_full_info().pss for member in family) >> 20
            print(
                f"10 and 100 {name}: {seconds[0]:.2f} and {seconds[1]:.2f} s of CPU, "
                f"{seconds[1] / seconds[0]:.1f}x; the encoder then has {memory} MB"
            )


def encoders(folder):
    """Each encoder's tower only sleeps, as a host does while its accelerator works."""
    model = inputs.write_checkpoint(folder / "narrow", wide=False)
    for count in (1, 2, 4):
        flags = "--topology", "e-pd", "--precision", "auto", "--encoders", count
        with ours(model, *flags, env=inputs.with_sleeping_towers(folder)) as cluster:
            print(f"{count} encoders, whose towers sleep for {inputs.TOWER_SECONDS} s:")
            asyncio.run(measure(cluster.url, ["phone_photos_s"], cluster.status().replicas))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="COMMAND")
    parser.add_argument("--only", type=lambda text: text.split(","), default=[])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        compare(folder := Path(name), options.peer, options.only)
        if "growth" in options.only:
            with ours(inputs.write_checkpoint(folder / "narrow", wide=False)) as cluster:
                asyncio.run(growth(cluster))
        if "encoders" in options.only:
            encoders(folder)


if __name__ == "__main__":
    main()
