"""Requests through kills, freezes and partitions. The seed fixes the requests and the faults."""

import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import eventually, local_cluster, question, tokens_of
from support.fleet import fleet
from support.tiny import picture
from support.transports import NEEDS_NIXL

ROLES = ("encoder", "prefill", "decode", "store")
CLIENTS = 8
SEED = int(os.environ.get("CHAOS_SEED", "0"))


def request(number):
    draw = random.Random(f"{SEED} {number}")
    pictures = [picture(draw.choice([draw.randrange(20), 100 + number])) for _ in range(number % 3)]
    text = draw.choice(["A shared opening. " * 5, ""]) + "word " * draw.randrange(30)
    return question(text, *pictures, temperature=1, seed=number, max_tokens=draw.randint(1, 150))


def kill(node, seconds):
    node.process.kill()
    node.process.wait()
    node.start()
    node.wait()


def freeze(node, seconds):
    node.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    node.process.send_signal(signal.SIGCONT)


def partition(node, seconds):
    node.relay.cut()
    time.sleep(seconds)
    node.relay.mend()


def inflict(nodes, count):
    """Two faults overlap, so at times a role has no replica."""
    draw, locks = random.Random(SEED), {node: threading.Lock() for node in nodes}
    # Twelve in a row meet every role with every fault.
    pairs = zip(itertools.cycle(ROLES), itertools.cycle((kill, freeze, partition)))
    plan = [
        (
            fault,
            draw.choice([n for n in nodes if n.role == role]),
            draw.uniform(0, 2),
            draw.uniform(1, 6),
        )
        for role, fault in itertools.islice(pairs, count)
    ]
    draw.shuffle(plan)

    def run(fault, node, delay, seconds):
        time.sleep(delay)
        with locks[node]:
            fault(node, seconds)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, *zip(*plan, strict=True)))


@pytest.mark.parametrize(
    ("requests", "faults", "transport"),
    [
        (100, 6, "shm"),
        pytest.param(1000, 36, "shm", marks=pytest.mark.slow),
        pytest.param(1000, 36, "tcp", marks=pytest.mark.slow),
        pytest.param(1000, 36, "nixl", marks=[pytest.mark.slow, NEEDS_NIXL]),
    ],
)
def test_no_request_is_lost_or_changed(vision_model, tmp_path, capsys, requests, faults, transport):
    answers, numbers, calm = {}, itertools.count(), threading.Event()

    def client():
        while (number := next(numbers)) < requests or not calm.is_set():
            pieces = cluster.stream(request(number), timeout=200)
            answers[number] = [token for piece in pieces for token in tokens_of(piece)]
            time.sleep(0.1)

    # So little KV that requests are preempted too.
    settings = {"threads": 1, "silence_seconds": 2, "kv_cache_mb": 0.75, "store_mb": 1}
    # Some text prompts skip the hand-off, and the rest go through it.
    settings |= {"kv_transport": transport, "local_prefill_tokens": 40, "prefill_tokens": 64}
    with fleet(vision_model, tmp_path, ROLES * 2, relayed=True, **settings) as cluster:
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(client) for _ in range(CLIENTS)]
            try:
                inflict(cluster.nodes[:-1], faults)
            finally:
                calm.set()
        for each in clients:
            each.result()
        eventually(lambda: all(replica.state == "ready" for replica in cluster.status().replicas))
        cluster.assert_idle()
        resumes, direct = cluster.metric("resumes_total"), cluster.metric("direct_units_total")
        preemptions = cluster.gauge("preemptions")
        cluster.generate(question(picture(0), cache_salt="after the faults"))
        assert transport in {t.transport for r in cluster.status().replicas for t in r.transfers}

    with local_cluster(vision_model, "epd", log_requests=False) as undisturbed:
        for batch in (list(answers)[start : start + 64] for start in range(0, len(answers), 64)):
            expected = undisturbed.together(map(request, batch))
            assert [answers[number] for number in batch] == list(map(tokens_of, expected))
    assert len(answers) >= requests
    assert resumes
    with capsys.disabled():
        print(f"\n{len(answers)} requests through {faults} faults on {transport}, none changed:")
        print(f"{resumes:.0f} resumes, {preemptions:.0f} preemptions, {direct:.0f} direct units")
