"""Steady requests over both protocols, while a test changes the cluster."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from support.cluster import question, tokens_of
from support.tiny import picture
from triptych.services.cli.connection import credentials
from triptych.services.runtime.keys import API_KEY

PROMPTS = 4


def request(number):
    return question(picture(100 + number % PROMPTS), "Go", temperature=1, seed=1, max_tokens=60)


def answers(cluster):
    return [tokens_of(cluster.generate(request(number))) for number in range(PROMPTS)]


@contextlib.contextmanager
def under_load(cluster):
    """Yields a list of (prompt, tokens) that grows. No client retries; any failure is raised."""
    results, done, fresh = [], threading.Event(), itertools.count(1000)

    key = credentials(API_KEY)

    def repeat(call):
        for number in itertools.count():
            if done.wait(0.05):
                return
            call(number)

    def known(number):
        results.append(
            (
                number % PROMPTS,
                tokens_of(cluster.generate(request(number), timeout=200, metadata=key)),
            )
        )

    def new_picture(_):
        assert (
            len(
                tokens_of(
                    cluster.generate(question(picture(next(fresh))), timeout=200, metadata=key)
                )
            )
            == 12
        )

    def over_http(_):
        body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 20}
        http.post("/v1/chat/completions", json=body).raise_for_status()

    with (
        httpx.Client(base_url=cluster.url, timeout=200, headers=key) as http,
        ThreadPoolExecutor() as threads,
    ):
        clients = [threads.submit(repeat, call) for call in (known, new_picture, over_http)]
        try:
            yield results
        finally:
            done.set()
        for client in clients:
            client.result()
