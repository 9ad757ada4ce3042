"""The cost of all that surrounds a step, shown by checkpoints with next to no arithmetic.

ARGS='--peer "COMMAND"' also measures another server, which the command starts with {model} as a
folder, "plumbing" as its name and {port} on 127.0.0.1.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import random
import shlex
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import httpx
import numpy as np
import torch
import transformers
import yaml

from support.certificates import Authority
from support.cluster import eventually
from support.processes import background, free_ports, served
from support.transports import config_with, endpoint, exporter_process
from triptych.connectors.transports import nixl
from triptych.connectors.transports.interface import HostMemory, Region

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Layers, heads and a head's width. The second has the KV of Llama-3-8B.
NARROW, WIDE_KV = (1, 1, 64), (32, 8, 128)
WORDS = ("stone", "cloud", "table", "green", "north", "paper", "light", "horse", "music", "bread")
COPY_BYTES = 512 << 20


def write_checkpoint(folder, layers, heads, head_dim):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 4096}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "head_dim": head_dim}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


async def complete(http, words, tokens, **sampling):
    """Returns the seconds from sending to each chunk of text, with the tokens that came by then."""
    body = {
        "model": "plumbing",
        "messages": [{"role": "user", "content": " ".join(random.choices(WORDS, k=words))}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    began = time.perf_counter()
    async with http.post("/v1/chat/completions", json=body | sampling) as response:
        response.raise_for_status()
        lines = [(time.perf_counter() - began, line) async for line in response.content]
    chunks = [(at, line) for at, line in lines if line.startswith(b"data: {")]
    assert count_tokens(chunks[-1][1]) == tokens
    return [(at, line) for at, line in chunks[:-1] if b'"content":""' not in line]


def count_tokens(line):
    return json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"]


async def closed_loop(http, clients, requests_each, tokens, **sampling):
    """Returns the requests a second, and every answer."""

    async def client():
        return [await complete(http, 20, tokens, **sampling) for _ in range(requests_each)]

    began = time.perf_counter()
    answers = await asyncio.gather(*(client() for _ in range(clients)))
    return clients * requests_each / (time.perf_counter() - began), itertools.chain(*answers)


def hold_times(answer):
    """How long each chunk's first token waited for its last, if they were made at an even pace."""
    for (before, earlier), (at, line) in itertools.pairwise(answer):
        yield (at - before) * (1 - 1 / max(1, count_tokens(line) - count_tokens(earlier)))


async def streams(http):
    await closed_loop(http, 16, 2, 16)
    counted = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    answers = (await closed_loop(http, 256, 1, 128, **counted))[1]
    held = [seconds for answer in answers for seconds in hold_times(answer)]
    idle = [(await complete(http, 20, 2))[0][0] for _ in range(50)]
    return {
        "greedy": 256 * (await closed_loop(http, 256, 1, 256))[0],
        "sampled": 64 * (await closed_loop(http, 256, 1, 64, temperature=0.7, top_p=0.9))[0],
        "requests": (await closed_loop(http, 64, 20, 2))[0],
        "idle_ms": 1e3 * statistics.median(idle),
        "held_p99_ms": 1e3 * statistics.quantiles(held, n=100)[-1],
        "held_max_ms": 1e3 * max(held),
    }


async def handoff(http):
    answers = [await complete(http, 1970, 2) for _ in range(4)][1:]
    return {
        "first": statistics.median(answer[0][0] for answer in answers),
        "both": statistics.median(answer[-1][0] for answer in answers),
        "pause": statistics.median(answer[-1][0] - answer[0][0] for answer in answers),
    }


def measure(label, workload, url):
    async def run():
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(900)
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
            return await workload(http)

    figures = asyncio.run(run())
    print(f"{label}:", ", ".join(f"{name} {value:.5g}" for name, value in figures.items()))
    return figures


def measure_ours(workload, model, topology, **settings):
    config = {"version": 1, "model": str(model), "served_model_name": "plumbing"} | settings
    (path := model / "cluster.yaml").write_text(yaml.safe_dump(config))
    with (
        contextlib.redirect_stdout(None),  # The cluster's log.
        served(model, "--config", path, "--topology", topology) as cluster,
        contextlib.redirect_stdout(sys.__stdout__),
    ):
        figures = measure(f"{topology} {settings or ''}", workload, cluster.url)
        for moved in (t for replica in cluster.status().replicas for t in replica.transfers):
            print(f"  KV by {moved.transport}: {moved.bytes / moved.seconds / 1e9:.2f} GB/s")
    return figures


@contextlib.contextmanager
def peer_server(command, model):
    """Runs another server, and yields its URL."""
    [port] = free_ports(1)
    program, *arguments = (word.format(model=model, port=port) for word in shlex.split(command))

    def is_up():
        assert peer.poll() is None, peer.output()
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with (
        contextlib.redirect_stdout(None),
        background(*arguments, command=program) as peer,
        contextlib.redirect_stdout(sys.__stdout__),
    ):
        eventually(is_up, 900)
        yield f"http://127.0.0.1:{port}"


def measure_peer(command, model):
    with peer_server(command, model) as url:
        return measure("peer", streams, url)


def send_on_request(connection):
    data = np.ones(COPY_BYTES, np.uint8)
    while connection.recv(1):
        connection.sendall(data)


async def copy_rates():
    """The best of five copies between two idle processes, in GB/s."""
    target = HostMemory(np.ones(COPY_BYTES, np.uint8))

    async def rate(copy):
        times = []
        for _ in range(5):
            began = time.perf_counter()
            await copy()
            times.append(time.perf_counter() - began)
        return COPY_BYTES / min(times) / 1e9

    async def over_socket():
        near.sendall(b"?")
        assert near.recv_into(target.host, COPY_BYTES, socket.MSG_WAITALL) == COPY_BYTES

    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    sender = multiprocessing.get_context("spawn").Process(target=send_on_request, args=[far])
    with near, far:
        sender.start()
        rates = {"socket": await rate(over_socket)}
    sender.join()

    async def transport_rate(choice, tls=None):
        with exporter_process(choice, COPY_BYTES, tls=tls) as (_, offer):
            async with endpoint(choice, config_with(tls)) as reader:
                whole = [Region(0, 0, COPY_BYTES)]
                return await rate(lambda: reader.read(offer, target, whole, "kv"))

    for choice in ("tcp", "shm", *["nixl"] * nixl.is_installed()):
        rates[choice] = await transport_rate(choice)
    with tempfile.TemporaryDirectory() as folder:
        rates["tcp with TLS"] = await transport_rate("tcp", Authority(Path(folder)).issue())
    print("GB/s:", ", ".join(f"{name} {value:.2f}" for name, value in rates.items()))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="COMMAND")
    peer_command = parser.parse_args().peer
    transformers.logging.disable_progress_bar()
    rates = asyncio.run(copy_rates())
    with tempfile.TemporaryDirectory() as folder:
        wide = write_checkpoint(Path(folder, "wide"), *WIDE_KV)
        joined, split = (measure_ours(handoff, wide, topology) for topology in ("e-pd", "e-p-d"))
        # A pool with room for one prompt has all of its memory written by the first request.
        measure_ours(handoff, wide, "e-pd", kv_cache_mb=520)
        for transport in ("shm", "tcp"):
            measure_ours(handoff, wide, "e-p-d", kv_cache_mb=520, kv_transport=transport)
        narrow = write_checkpoint(Path(folder, "narrow"), *NARROW)
        ours, apart = (measure_ours(streams, narrow, topology) for topology in ("e-pd", "e-p-d"))
        measure_ours(streams, narrow, "e-p-d", local_prefill_tokens=0)
        peer = peer_command and measure_peer(peer_command, narrow)
    added = (split["pause"] - joined["pause"]) / split["first"]
    print(f"\nThe pause that e-p-d adds, over the prefill's time: {added:.1%}")
    print(f"Time to two tokens, e-p-d over e-pd: {split['both'] / joined['both']:.2f}x")
    print(f"The portable transport, over a plain socket: {rates['tcp'] / rates['socket']:.0%}")
    print(f"Requests a second, e-p-d over e-pd: {apart['requests'] / ours['requests']:.2f}")
    print(f"Longest that a token was held: {ours['held_max_ms']:.0f} ms")
    if peer:
        print(
            f"First token when idle, over the peer: {peer['idle_ms'] / ours['idle_ms']:.2f}x sooner"
        )
        for name in ("requests", "greedy", "sampled"):
            print(f"The {name} rate, over the peer's: {ours[name] / peer[name]:.2f}x")


if __name__ == "__main__":
    main()
