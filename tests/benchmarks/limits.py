"""How soon input past each limit is refused, under a memory cap, while another stream goes on."""

import itertools
import tempfile
import threading
import time
from pathlib import Path

from support import oversized, tiny
from support.cluster import question
from support.fleet import cap_memory, fleet, memory_mb

CAP_MB = 600


def main():
    folder, arrivals, done = Path(tempfile.mkdtemp()), [], threading.Event()

    def keep_streaming():
        while not done.is_set():
            arrivals.extend(
                time.monotonic() for _ in cluster.stream(question("Go", max_tokens=2000))
            )

    model = tiny.write_vision_model(folder / "model")
    with fleet(model, folder, ["store", "encoder", "lm"], threads=1, kv_cache_mb=64) as cluster:
        cluster.generate(question(tiny.picture(0)))
        cap_memory(cluster, CAP_MB)
        before = memory_mb(cluster)["gateway"]
        (streamer := threading.Thread(target=keep_streaming)).start()
        for name, send, make, cause in oversized.cases(scale=50):
            data = make()
            time.sleep(0.5)
            started = time.monotonic()
            assert cause in send(cluster, data)
            ended = time.monotonic()
            time.sleep(0.1)
            times = [started, *(at for at in arrivals if started < at < ended), ended]
            pause = max(later - earlier for earlier, later in itertools.pairwise(times))
            grown = memory_mb(cluster, "VmHWM")["gateway"] - before
            print(
                f"{name:15} {ended - started:5.2f} s; pause {pause:.2f} s; peak so far +{grown} MB"
            )
        done.set()
        streamer.join()


if __name__ == "__main__":
    main()
