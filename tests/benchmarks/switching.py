"""How soon a gateway routes by a replica's new role, on Ray, while four streams run."""

import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import yaml

from support.cluster import eventually, question, tokens_of
from support.processes import SMOLVLM, served
from triptych.protos.v1.admin_pb2 import ScaleRequest

SWITCHES = 20
POOLS = {"encoder": {}, "prefill": {"replicas": 2}, "decode": {}}


def main():
    def stream():
        count = 0
        while not done.is_set():
            count += 1
            assert tokens_of(cluster.generate(request)) == expected
        return count

    def switched(role):
        """The page's figures are the gateway's own view. Asking for them polls no replica."""
        status = http.get("/admin/status").json()
        return [r["role"] for r in status["replicas"]].count(role) == 2 and status

    with tempfile.TemporaryDirectory() as folder:
        fields = {"version": 1, "log_requests": False, "local_prefill_tokens": 0, "pools": POOLS}
        (file := Path(folder, "cluster.yaml")).write_text(yaml.safe_dump(fields))
        with (
            served(SMOLVLM, "--config", file) as cluster,
            httpx.Client(base_url=cluster.url) as http,
            ThreadPoolExecutor() as threads,
        ):
            request, done, times = question("Tell a tale.", max_tokens=32), threading.Event(), []
            expected = tokens_of(cluster.generate(request))
            streams = [threads.submit(stream) for _ in range(4)]
            try:
                for target, source in [("decode", "prefill"), ("prefill", "decode")] * (
                    SWITCHES // 2
                ):
                    time.sleep(random.uniform(1, 3))
                    asked = time.time()
                    cluster.admin.Scale(ScaleRequest(pool=target, replicas=2, source=source))
                    status = eventually(lambda target=target: switched(target))
                    times.append((time.time() - status["changes"][0]["time"], time.time() - asked))
            finally:
                done.set()
            print(f"{sum(each.result() for each in streams)} answers, all unchanged")
    for name, seconds in zip(
        ("the supervisor's decision", "Admin.Scale"), zip(*times, strict=True), strict=True
    ):
        print(f"from {name}: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
