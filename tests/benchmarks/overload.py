"""Memory over many requests, and what happens to more than a cluster can take."""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
from PIL import Image

from support import oversized, tiny
from support.cluster import question
from support.fleet import cap_memory, fleet, memory_mb

ROLES = ["store", "encoder", "prefill", "decode"]
SETTINGS = {"threads": 1, "kv_cache_mb": 32, "store_mb": 1}


def many_requests(model, folder):
    """Half have a new picture, and a tenth are cancelled."""

    def ask(number):
        pictures = [tiny.picture(number)] if number % 2 else []
        call = cluster.stream(
            question(f"Number {number}", *pictures, low=number % 8 != 1, max_tokens=8)
        )
        next(call) if number % 10 == 0 else list(call)
        call.cancel()

    with fleet(model, folder, ROLES, **SETTINGS) as cluster, ThreadPoolExecutor(16) as threads:
        for thousands in range(0, 12, 2):
            list(threads.map(ask, range(thousands * 1000, (thousands + 2) * 1000)))
            print(f"  after {thousands + 2:2},000 requests, MB: {memory_mb(cluster)}", flush=True)
        cluster.assert_idle()


async def screenshots(model, folder):
    """A chat's 30 screenshots are 1920x1080 PNGs of about 250 kB, of which 2 are its own."""

    def screenshot(seed):
        page = Image.new("RGB", (1920, 1080), "white")
        page.paste(tiny.picture(seed, 380, 220), (seed * 37 % 1500, seed * 53 % 800))
        return oversized.image_part(tiny.to_bytes(page, compress_level=1))

    async def chat(body):
        outcomes = []
        for _ in range(2):
            response = await http.post("/v1/chat/completions", content=body)
            outcomes.append(response.status_code)
        return outcomes

    common = [screenshot(n) for n in range(28)]
    bodies = [
        oversized.body([*map(screenshot, (100 + n, 300 + n)), *common], max_tokens=8)
        for n in range(200)
    ]
    # The store holds fewer units than one request has.
    settings = SETTINGS | {"ec": f"file://{folder}/store?max_mb=1", "encoder_cache_tokens": 512}
    with fleet(model, folder, ROLES[1:], **settings) as cluster:
        cap_memory(cluster, 3000)
        before, started = memory_mb(cluster), time.monotonic()
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=cluster.url, timeout=900, limits=limits) as http:
            outcomes = Counter(
                code for codes in await asyncio.gather(*map(chat, bodies)) for code in codes
            )
        assert outcomes.keys() <= {200, 429}
        peaks = {role: peak - before[role] for role, peak in memory_mb(cluster, "VmHWM").items()}
        entry = next(Path(folder, "store").glob("*.entry")).stat().st_size
        print(
            f"  {len(bodies[0]) / 2**20:.1f} MB a request; the store holds {2**20 // entry} units"
        )
        print(f"  {dict(outcomes)} in {time.monotonic() - started:.0f} s; peak MB added: {peaks}")
        print(f"  {cluster.metric('direct_units_total'):.0f} units went past the store")
        cluster.assert_idle()


def ten_times_capacity(model, folder):
    def request(number):
        return question(f"Number {number}", max_tokens=1000)

    with fleet(
        model, folder, ["store", "encoder", "lm"], limits={"requests": 64}, **SETTINGS
    ) as cluster:
        started = time.monotonic()
        for _ in range(2):
            cluster.together(map(request, range(64)))
        capacity, waits, calls = 128 / (time.monotonic() - started), {}, []
        due, draw = time.monotonic(), random.Random(0)
        for number in range(int(capacity * 10 * 20)):
            due += draw.expovariate(capacity * 10)
            time.sleep(max(0, due - time.monotonic()))
            sent = time.monotonic()
            calls.append(call := cluster.generate.future(request(number)))
            call.add_done_callback(
                lambda call, sent=sent: waits.update({call: time.monotonic() - sent})
            )
        assert {call.code() for call in calls} == {
            grpc.StatusCode.OK,
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        }
        cluster.assert_idle()
        print(f"  capacity {capacity:.1f} requests/s; offered ten times that for 20 s")
        for name, failed in (("answered", False), ("refused", True)):
            times = [waits[call] for call in calls if bool(call.exception()) == failed]
            print(
                f"  {len(times)} {name}: median {statistics.median(times):.3f} s,",
                f"longest {max(times):.3f} s",
            )


def main():
    with tempfile.TemporaryDirectory() as name:
        model = tiny.write_vision_model(folder := Path(name))
        config = json.loads((model / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = 16384
        (model / "config.json").write_text(json.dumps(config))
        for part in (ten_times_capacity, screenshots, many_requests):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                print(part.__name__, flush=True)
                if running := part(model, folder):
                    asyncio.run(running)


if __name__ == "__main__":
    main()
