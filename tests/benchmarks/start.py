"""How long `triptych serve` takes to be ready, and to add a replica, and the memory that it holds.

It drives only the command and the public API, so it can also time another commit's source.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from support.cluster import Client, eventually, question
from support.processes import SMOLVLM, background, port_flags, triptych
from support.tiny import picture

SETTLE_SECONDS = 3  # A step begins once the last one's processes have started or ended.
POLL_SECONDS = 0.05
SCALING_TO_ZERO = """
version: 1
pools:
  encoder: {min_replicas: 0, max_replicas: 2, scaling: {shrink_after_seconds: 2}}
  lm: {replicas: 1, max_replicas: 2}
"""


def seconds_until(holds, began):
    while not holds():
        assert time.perf_counter() - began < 300, "it never happened"
        time.sleep(POLL_SECONDS)
    return time.perf_counter() - began


@contextlib.contextmanager
def serving(*flags):
    """Gives a client, and the seconds from the command's start to its line `Ready`."""
    ports = port_flags()
    began = time.perf_counter()
    with background("serve", *flags, *ports) as process:
        ready = seconds_until(lambda: "Ready" in process.output() or process.poll(), began)
        assert process.poll() is None
        client = Client(f"127.0.0.1:{ports[1]}", ports[3])
        client.process = psutil.Process(process.pid)
        time.sleep(SETTLE_SECONDS)
        with client.channel:
            yield client, ready


def usage(root):
    """The gigabytes (PSS) that a process and its descendants hold, and their CPU seconds."""
    family = [root, *root.children(recursive=True)]
    gigabytes = sum(process.memory_full_info().pss for process in family) / 1e9
    return gigabytes, sum(sum(process.cpu_times()[:4]) for process in family)


def pool(cluster, name):
    return next(each for each in cluster.status().pools if each.name == name)


def scale(cluster, name, size, *flags):
    triptych("scale", name, size, "--address", cluster.address, *flags, check=True)


def time_growth(cluster, name, figures):
    began = time.perf_counter()
    scale(cluster, name, 2, "--timeout", 0)
    command = time.perf_counter() - began
    total = seconds_until(lambda: pool(cluster, name).ready == 2, began)
    figures[f"a new {name} replica, from the start of `triptych scale`, s"].append(total)
    figures[f"a new {name} replica, from the end of `triptych scale`, s"].append(total - command)
    scale(cluster, name, 1)
    time.sleep(SETTLE_SECONDS)


def time_wake(cluster, seed, figures):
    scale(cluster, "encoder", "auto")
    eventually(lambda: not any(r.pool == "encoder" for r in cluster.status().replicas), 120)
    time.sleep(SETTLE_SECONDS)
    request = question(picture(seed), max_tokens=1)
    began = time.perf_counter()
    call = cluster.generate.future(request)

    def has_encoder():
        return any(r.pool == "encoder" and r.state == "ready" for r in cluster.status().replicas)

    figures["from zero encoders, a request to a ready one, s"].append(
        seconds_until(has_encoder, began)
    )
    call.cancel()  # The rest would time the tower.


def measure_start(model, topology, rounds, figures):
    for _ in range(rounds):
        with serving(model, "--topology", topology) as (cluster, ready):
            gigabytes, cpu_seconds = usage(cluster.process)
        figures[f"{topology}: ready, s"].append(ready)
        figures[f"{topology}: CPU time to start, s"].append(cpu_seconds)
        figures[f"{topology}: memory (PSS), GB"].append(gigabytes)


def measure_scaling(model, rounds, figures):
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "cluster.yaml")
        config.write_text(SCALING_TO_ZERO)
        with serving(model, "--config", config) as (cluster, _):
            scale(cluster, "encoder", 1)
            time.sleep(SETTLE_SECONDS)
            for name in ("encoder", "lm") * rounds:
                time_growth(cluster, name, figures)
            for seed in range(rounds):
                time_wake(cluster, seed, figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--topologies", nargs="*", default=["e-pd", "e-p-d"])
    options = parser.parse_args()
    figures = defaultdict(list)
    with serving(options.model):  # This start downloads the model, and fills the disk's caches.
        pass
    for topology in options.topologies:
        measure_start(options.model, topology, options.rounds, figures)
    measure_scaling(options.model, options.rounds, figures)
    for name, values in figures.items():
        each = ", ".join(f"{value:.2f}" for value in values)
        print(f"{name}: {statistics.median(values):.2f} ({each})")


if __name__ == "__main__":
    main()
