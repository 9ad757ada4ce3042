"""How long a light request waits beside each kind of heavy traffic, under a cap on memory.

The models have next to no arithmetic, and a tower sleeps for each unit. The heavy traffic has the
light request's own key and priority, except in the row `pictures`. ARGS="--only ROW" runs one row.
"""

import argparse
import asyncio
import contextlib
import io
import math
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from benchmarks import media_inputs
from benchmarks.neighbour_traffic import KEYS, ROWS
from support import retrieval
from support.fleet import cap_memory, fleet, memory_mb

ALLOWANCE_SECONDS = 0.5
EXTRA_MEMORY_MB = 1500  # For each process, beyond what it has once it is ready.
LIGHT_REQUESTS = 4
PAUSE_SECONDS = 0.3  # Before each light request.
LIGHT_TIMEOUT_SECONDS = 60
LONGEST_ROW_SECONDS = 60
COLUMNS = "{:14} {:>7} {:>7} {:>7} {:>15} {:>7} {:>10} {:>12}  {}"


@dataclass(frozen=True)
class Result:
    alone: float
    beside: float  # The slowest of the light requests. It is infinite if one failed.
    piece: float
    heavy: Counter[str]  # The heavy requests, by how they ended.

    @property
    def wait(self):
        return max(0.0, self.beside - self.alone)

    @property
    def is_within(self):
        return self.wait <= self.piece + ALLOWANCE_SECONDS


async def send(http, request):
    """Returns the response's status, or the name of the connection's error."""
    headers = {"content-type": "application/json", "authorization": f"Bearer {request.key}"}
    body = aiohttp.BytesPayload(request.body)
    try:
        async with http.post(request.path, data=body, headers=headers) as response:
            async for _ in response.content.iter_any():
                pass
            return str(response.status)
    except aiohttp.ClientError as error:
        return type(error).__name__


async def time_together(http, requests):
    started = time.monotonic()
    await asyncio.gather(*(send(http, request) for request in requests))
    return time.monotonic() - started


async def time_light(http, row):
    request = row.light()
    started = time.monotonic()
    with contextlib.suppress(TimeoutError):
        if await asyncio.wait_for(send(http, request), LIGHT_TIMEOUT_SECONDS) == "200":
            return time.monotonic() - started
    return math.inf


async def time_piece(http, row):
    whole = await time_together(http, row.piece())
    overhead = await time_together(http, row.overhead())
    return max(0.0, whole - overhead) / row.pieces


async def time_beside(http, row, heavy):
    """Returns the longest time of the light requests."""
    times = []
    ends = time.monotonic() + LONGEST_ROW_SECONDS
    while time.monotonic() < ends and math.inf not in times:
        is_running = not all(task.done() for task in heavy)
        if len(times) >= LIGHT_REQUESTS and not (row.to_the_end and is_running):
            break
        await asyncio.sleep(PAUSE_SECONDS)
        times.append(await time_light(http, row))
    return max(times)


async def measure(url, row):
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector) as http:
        alone = min([await time_light(http, row) for _ in range(3)])
        assert alone < math.inf, f"the light request of {row.name} fails alone"
        piece = await time_piece(http, row)
        heavy = [asyncio.create_task(send(http, request)) for request in row.heavy()]
        beside = await time_beside(http, row, heavy)
        outcomes = Counter(task.result() if task.done() else "cancelled" for task in heavy)
        for task in heavy:
            task.cancel()
        await asyncio.wait(heavy)
    return Result(alone=alone, beside=beside, piece=piece, heavy=outcomes)


def run_row(cluster, row):
    """Prints a row. Returns whether it passed, and the roles of the processes that have ended."""
    result = asyncio.run(measure(cluster.url, row))
    ended = [node.role for node in cluster.nodes if node.process.poll() is not None]
    line = COLUMNS.format(
        row.name,
        f"{result.alone:.2f} s",
        f"{result.beside:.2f} s",
        f"{result.wait:.2f} s",
        f"{row.piece_name} {result.piece:.2f} s",
        "yes" if result.is_within else "NO",
        ", ".join(ended) or "none",
        "" if ended else f"{memory_mb(cluster, 'VmHWM')['gateway']} MB",
        ", ".join(f"{count} {outcome}" for outcome, count in result.heavy.items()),
    )
    print(line, file=sys.__stdout__, flush=True)
    return result.is_within and not ended, ended


@contextlib.contextmanager
def capped_cluster(model, roles, folder):
    """Shows the processes' logs only if the block raises."""
    logs = io.StringIO()
    settings = {"served_model_name": "media", "kv_cache_mb": 512}
    try:
        with contextlib.redirect_stdout(logs), fleet(model, folder, roles, **settings) as cluster:
            cap_memory(cluster, EXTRA_MEMORY_MB)
            yield cluster
    except Exception:
        print(logs.getvalue())
        raise


def run_rows(rows, model, roles, folder):
    """Returns whether all rows passed. A cluster that loses a process is started again."""
    waiting = list(rows)
    all_passed = True
    while waiting:
        with capped_cluster(model, roles, folder) as cluster:
            while waiting:
                passed, ended = run_row(cluster, waiting.pop(0))
                all_passed = all_passed and passed
                if ended:
                    break
                cluster.assert_idle()
    return all_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [row.name for row in ROWS]
    parser.add_argument("--only", choices=names, action="append", metavar="|".join(names))
    chosen = parser.parse_args().only or names
    chats = [row for row in ROWS if row.name in chosen and not row.embeds]
    embeddings = [row for row in ROWS if row.name in chosen and row.embeds]
    os.environ["TRIPTYCH_API_KEY"] = ",".join(KEYS.values())
    os.environ["TRIPTYCH_ADMIN_KEY"] = KEYS["first"][::-1]
    heads = ["alone", "beside", "wait", "in hand", "within", "restarted", "gateway peak", "heavy"]
    print(COLUMNS.format("row", *heads), flush=True)
    passed = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if embeddings:
            model = retrieval.write_decoder(folder / "embedder")
            passed.append(run_rows(embeddings, model, ["encoder"], folder))
        if chats:
            model = media_inputs.write_checkpoint(folder / "media", wide=False)
            os.environ.update(media_inputs.with_sleeping_towers(folder))
            passed.append(run_rows(chats, model, ["store", "encoder", "lm"], folder))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
