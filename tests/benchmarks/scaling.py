"""Time and memory at the usual size and at ten times that, beside the arithmetic needed."""

import argparse
import time

import psutil

from support.cluster import question
from support.processes import SMOLVLM, served
from triptych.services.bench.inputs import Inputs

# SmolVLM-256M's operations: for a token's layers, for its logits, for each key that it attends to,
# and for a tile.
LAYERS, LOGITS, KEY, TILE = 212e6, 57e6, 69e3, 213e9
KV_BYTES = 46080


def operations(usage):
    tokens = usage.prompt_tokens + usage.completion_tokens
    lm = tokens * LAYERS + usage.completion_tokens * LOGITS + tokens**2 / 2 * KEY
    return lm + usage.encoded_units * TILE


def memory(cluster):
    root = psutil.Process(cluster.process.pid)
    return sum(process.memory_full_info().pss for process in [root, *root.children(True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="float32")
    inputs = Inputs(time.time_ns())
    loads = {
        **{f"{n} words": [question(inputs.words(n), max_tokens=1)] for n in (700, 7000)},
        **{
            f"{n} requests": [question(inputs.story(), max_tokens=32) for _ in range(n)]
            for n in (16, 160)
        },
        **{
            f"{n} pictures": [question(*(inputs.photo() for _ in range(n)), max_tokens=1)]
            for n in (1, 9)
        },
    }
    with served(SMOLVLM, "--precision", parser.parse_args().precision) as cluster:
        for name, requests in loads.items():
            before, started = memory(cluster), time.perf_counter()
            usages = [response.usage for response in cluster.together(requests)]
            seconds, grown = time.perf_counter() - started, memory(cluster) - before
            tokens = sum(usage.prompt_tokens + usage.completion_tokens for usage in usages)
            work, kv = sum(map(operations, usages)) / 1e9, tokens * KV_BYTES / 1e6
            print(f"{name:13} {tokens:5} tokens {work:6.0f} G operations {seconds:6.1f} s", end="")
            print(f"{grown / 1e6:6.0f} MB more memory, of which KV {kv:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
