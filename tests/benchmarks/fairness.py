"""Each tenant's share of a cluster that one of them floods, beside its due by weight.

Every tenant sends requests of one size, so its share of the answers is its share of the work.
"""

import argparse
import asyncio
import copy
import itertools
import os
import random
import secrets
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import grpc

from support import tiny
from support.cluster import question
from support.fleet import fleet
from triptych.protos.v1 import inference_pb2_grpc
from triptych.services.runtime.keys import ADMIN_KEY, bearer_metadata

SEATS = 4  # The LM's capacity, in requests at once.
TOLERANCE = 0.1
WARM_UP_SECONDS = 3
TOPOLOGIES = {"joined": ["encoder", "lm"], "split": ["encoder", "prefill", "decode"]}
# Large enough that the replicas are the bottleneck, and not the gateway or this client.
DECODER = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class Tenant:
    name: str
    weight: int
    streams: int  # The requests that it keeps open. Each tenant asks for more than its due.
    key: str


TENANTS = [
    Tenant("flood", weight=1, streams=10 * SEATS, key=secrets.token_hex()),
    Tenant("small", weight=1, streams=2 * SEATS, key=secrets.token_hex()),
    Tenant("large", weight=2, streams=3 * SEATS, key=secrets.token_hex()),
]


def workloads():
    letters = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz ", k=400))
    photo = tiny.picture(0, 60, 40).resize((1200, 800))
    return {
        "pictures": question(tiny.to_bytes(photo), max_tokens=2),
        "long-prompts": question(letters, max_tokens=2),
        "long-answers": question("Go on", max_tokens=100),
    }


async def count_answers(address, request, seconds):
    """Returns how many answers each tenant got in so many seconds, after a warm-up."""
    answers = Counter()
    salts = itertools.count()

    async def keep_asking(stub, tenant):
        metadata = bearer_metadata(tenant.key)
        while True:
            own = copy.deepcopy(request)
            own.cache_salt = str(next(salts))  # So that no cache saves any work.
            await stub.Generate(own, metadata=metadata)
            answers[tenant.name] += 1

    async with grpc.aio.insecure_channel(address) as channel, asyncio.TaskGroup() as group:
        stub = inference_pb2_grpc.InferenceStub(channel)
        tasks = [
            group.create_task(keep_asking(stub, tenant))
            for tenant in TENANTS
            for _ in range(tenant.streams)
        ]
        await asyncio.sleep(WARM_UP_SECONDS)
        answers.clear()
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
    return answers


def report(name, answers):
    """Prints the shares, and returns whether the flood's neighbours have kept theirs."""
    total_weight = sum(tenant.weight for tenant in TENANTS)
    kept = True
    for tenant in TENANTS:
        share = answers[tenant.name] / max(1, answers.total())
        due = tenant.weight / total_weight
        is_short = tenant.name != "flood" and share < due * (1 - TOLERANCE)
        kept = kept and not is_short
        figures = f"{tenant.weight:6} {answers[tenant.name]:8} {share:7.1%} {due:7.1%}"
        print(f"{name:14}{tenant.name:8}{figures}{'  SHORT' if is_short else ''}", flush=True)
    return kept


def tenants_config(folder):
    config = {}
    for tenant in TENANTS:
        keys_file = folder / f"{tenant.name}.keys"
        keys_file.write_text(tenant.key)
        config[tenant.name] = {"keys_file": str(keys_file), "weight": tenant.weight}
    return config


def main():
    requests = workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", choices=TOPOLOGIES, default="split")
    parser.add_argument("--workload", choices=requests, action="append")
    parser.add_argument("--seconds", type=float, default=20, help="for each workload")
    options = parser.parse_args()
    os.environ[ADMIN_KEY] = secrets.token_hex()
    results = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with mock.patch.dict(tiny.DECODER, DECODER):
            model = tiny.write_vision_model(folder)
        roles = ["store", *TOPOLOGIES[options.topology]]
        settings = {"threads": 1, "kv_cache_mb": 64, "max_sequences": SEATS}
        with fleet(model, folder, roles, tenants=tenants_config(folder), **settings) as cluster:
            print(
                f"{'flood of':14}{'tenant':8}{'weight':>6} {'answers':>8} {'share':>7} {'due':>7}"
            )
            for workload in options.workload or requests:
                counting = count_answers(cluster.address, requests[workload], options.seconds)
                results.append(report(workload, asyncio.run(counting)))
                cluster.assert_idle()
    if not all(results):
        sys.exit(f"A tenant got over {TOLERANCE:.0%} less than its due.")


if __name__ == "__main__":
    main()
