"""Each prefix is computed once in the cluster: routing by reports, reads from peers, and moves."""

import asyncio
import contextlib
import random
import time

import httpx
import pytest

from support.cluster import eventually, local_cluster, question, tokens_of
from support.streams import joined
from support.tiny import BLOCK_MB, picture
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.observability.usage import TIER_FIELDS
from triptych.services.gateway.routing.cache_index import POOL
from triptych.services.lm_protocol.block_hashes import block_key

TWO_LMS = {"lm": {"replicas": 2}}
HISTORY = 800  # Tokens, which are 50 blocks.


def history(seed, length=HISTORY):
    return random.Random(seed).choices(range(10, 200), k=length)


def raw(tokens, max_tokens=8, cache_salt=""):
    sampling = api.Sampling(max_tokens=max_tokens, temperature=1, seed=1, ignore_eos=True)
    return api.GenerateRequest(
        prompt={"token_ids": tokens}, sampling=sampling, cache_salt=cache_salt
    )


def prefills(response):
    return [stage for stage in response.stages if stage.name == "prefill"]


def computed(response):
    return sum(stage.count for stage in prefills(response))


def tiers(response):
    counts = {tier: getattr(response.usage, name) for tier, name in TIER_FIELDS.items()}
    counts["pool"] = response.usage.cached_tokens - sum(counts.values())
    return {tier: count for tier, count in counts.items() if count}


def lm_peers(cluster):
    peers = cluster.service("gateway").gateway.model.peers.all()
    return {peer.status.id: peer for peer in peers if "lm" in peer.status.parts}


def wait_for_reports(cluster):
    """Returns once every replica reports, and the gateway has no guess left."""
    caches = [peer.cache for peer in lm_peers(cluster).values() if peer.status.state == "ready"]
    eventually(lambda: all(cache.is_reported and not cache._expected for cache in caches))


@contextlib.contextmanager
def seeming_busy(cluster, replica_id):
    peer = lm_peers(cluster)[replica_id]
    peer.prefill_tokens += 10**6
    try:
        yield
    finally:
        peer.prefill_tokens -= 10**6


def slow_down(cluster):
    """A tiny model computes about as fast as its KV is read, so replicas would decline reads."""
    cluster.token_seconds = 1e-4
    for replica in cluster.launcher.replicas:
        if "lm" in replica.status().parts:
            runner = replica.services[-1].runner

            def step(batch, scheduled, real=runner.step):
                time.sleep(cluster.token_seconds * sum(map(len, scheduled.positions.values())))
                return real(batch, scheduled)

            runner.step = step


@contextlib.contextmanager
def reporting_cluster(*arguments, **settings):
    with local_cluster(*arguments, **settings) as cluster:
        slow_down(cluster)
        wait_for_reports(cluster)
        yield cluster


@pytest.fixture(scope="module")
def uncached(text_model):
    """Gives the tokens of a cluster that reuses nothing."""
    with local_cluster(text_model, prefix_cache=False) as cluster:
        yield lambda request: tokens_of(cluster.generate(request))


@pytest.fixture(scope="module")
def pair(text_model):
    with reporting_cluster(text_model, pools=TWO_LMS) as cluster:
        yield cluster


def home_of(cluster, request, **options):
    [stage] = prefills(cluster.generate(request, **options))
    wait_for_reports(cluster)
    return stage.replica


def test_requests_that_arrive_together_meet_at_one_replica(pair):
    responses = pair.together([raw([*history(1), n]) for n in range(10, 14)])
    assert len({prefills(response)[0].replica for response in responses}) == 1
    assert sum(map(computed, responses)) == HISTORY + 4


def test_a_gateway_finds_a_prefix_that_it_never_sent(pair):
    first, second = lm_peers(pair)
    for seed, other in ((2, first), (3, second)):
        with seeming_busy(pair, other):
            home = home_of(pair, raw(history(seed)))
        watcher = pair.service("gateway").gateway.model.peers.caches
        pair.launcher._loop.call_soon_threadsafe(watcher.stop, lm_peers(pair)[home])
        pair.status()
        wait_for_reports(pair)
        response = pair.generate(raw([*history(seed), 10]))
        assert (prefills(response)[0].replica, tiers(response)) == (home, {"pool": HISTORY})


def test_a_request_that_follows_load_reads_its_prefix_from_the_holder(pair, uncached):
    home = home_of(pair, raw(history(4)))
    before = pair.metric('tier_tokens_total{tier="peer"}')
    with seeming_busy(pair, home):
        body = {"prompt": [*history(4), 10], "max_tokens": 1}
        usage = httpx.post(f"{pair.url}/v1/completions", json=body).json()["usage"]
        again = pair.generate(request := raw([*history(4), 11]))
    details = {"cached_tokens": HISTORY, "peer_cached_tokens": HISTORY}
    assert usage["prompt_tokens_details"] == details
    assert (tiers(again), tokens_of(again)) == ({"pool": HISTORY}, uncached(request))
    assert pair.metric('tier_tokens_total{tier="peer"}') - before == HISTORY
    page = httpx.get(f"{pair.url}/admin/status").json()
    assert page["tiers"]["peer"] == before + HISTORY
    assert HISTORY in [entry["peer_cached_tokens"] for entry in page["recent"]]


def test_a_new_replica_reads_its_first_prefix_from_a_peer(text_model, uncached):
    with reporting_cluster(text_model, pools=TWO_LMS) as cluster:
        listed = cluster.launcher.directory.peers
        new_address = listed.pop()
        eventually(lambda: [p.cache.is_reported for p in lm_peers(cluster).values()] == [False])
        cluster.generate(raw(history(5)))
        listed.append(new_address)
        eventually(lambda: len(lm_peers(cluster)) == 2)
        wait_for_reports(cluster)
        requests = [raw([*history(5), n], max_tokens=60) for n in range(10, 22)]
        responses = cluster.together(requests)
    assert len({prefills(response)[0].replica for response in responses}) == 2
    assert [computed(response) for response in responses] == [1] * 12
    read = [n for n, response in enumerate(responses) if "peer" in tiers(response)]
    assert tokens_of(responses[read[0]]) == uncached(requests[read[0]])


def test_a_peer_that_dies_during_the_read_is_a_miss(text_model, uncached):
    with reporting_cluster(text_model, pools=TWO_LMS) as cluster:
        home = home_of(cluster, raw(history(6)))
        [other] = lm_peers(cluster).keys() - {home}
        transports = cluster.replica(other).transports

        async def read_then_die(offer, target, regions, payload, real=transports.read):
            await real(offer, target, regions, payload)
            for region in regions:  # What a dying peer's memory might have become.
                target.host[region.target : region.target + region.size] = 0xFF
            await asyncio.shield(cluster.replica(home).stop(drain=False))

        transports.read = read_then_die
        with seeming_busy(cluster, home):
            response = cluster.generate(request := raw([*history(6), 10]))
        assert cluster.replica(home).status().state != "ready"
        assert (tiers(response), tokens_of(response)) == ({}, uncached(request))
        assert (cluster.metric("resumes_total"), cluster.gauge("kv_restore_failures")) == (0, 1)


def test_a_chat_that_was_evicted_between_two_reports_is_forgotten(text_model, monkeypatch):
    settings = {"pools": TWO_LMS, "kv_cache_mb": 54 * BLOCK_MB}
    with reporting_cluster(text_model, **settings) as cluster:
        first, second = lm_peers(cluster)
        pool = cluster.service(second).tiers._pool
        [view] = pool.news.views
        with monkeypatch.context() as patch, seeming_busy(cluster, first):
            patch.setattr(view, "take_changes", dict)  # The changes wait, as for a slow gateway.
            cluster.generate(raw(history(7, length=320)))
            eventually(lambda: len(pool.pages) >= 20)
            chat_keys = [block_key(block_hash) for _, block_hash in list(pool.pages)]
            # Another gateway's request evicts the chat, so this gateway expects none of its blocks.
            patch.setattr(lm_peers(cluster)[second].cache, "expect", lambda *_: None)
            cluster.generate(raw(history(8, length=53 * 16), max_tokens=2))
        cache = lm_peers(cluster)[second].cache
        eventually(lambda: not any(cache.has(key, POOL) for key in chat_keys[1:]))


@pytest.mark.parametrize("tier", ["host", "folder"])
def test_an_evicted_chat_returns_to_the_replica_whose_tier_has_it(
    text_model, uncached, tmp_path, tier
):
    settings = {"kv_host_mb": 8} if tier == "host" else {"kv_folder": str(tmp_path / "kv")}
    settings |= {"pools": TWO_LMS, "kv_cache_mb": 54 * BLOCK_MB}
    with reporting_cluster(text_model, **settings) as cluster:
        first, second = lm_peers(cluster)
        with seeming_busy(cluster, first):
            for seed in (7, 8, 9):
                cluster.generate(raw(history(seed)))
                stored = (seed - 6) * HISTORY // 16
                eventually(lambda n=stored: cluster.gauge(f"kv_{tier}_blocks") >= n)
        wait_for_reports(cluster)
        response = cluster.generate(request := raw([*history(7), 10]))
    assert (tiers(response), tokens_of(response)) == ({tier: HISTORY}, uncached(request))
    assert tier == "folder" or prefills(response)[0].replica == second


@pytest.mark.slow
def test_salts_and_tenants_stay_apart_in_every_tier(text_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "one,two")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    settings = {"pools": TWO_LMS, "kv_host_mb": 8, "kv_folder": str(tmp_path / "kv")}

    def ask(key, salt):
        request = raw([*history(10), 10], cache_salt=salt)
        return cluster.generate(request, metadata=[("authorization", f"Bearer {key}")])

    with reporting_cluster(text_model, **settings) as cluster:
        home = prefills(ask("one", "a"))[0].replica
        eventually(lambda: cluster.gauge("kv_folder_blocks") >= HISTORY // 16)
        wait_for_reports(cluster)
        with seeming_busy(cluster, home):
            assert [tiers(ask("one", "b")), tiers(ask("two", "a"))] == [{}, {}]
            assert ask("one", "a").usage.cached_tokens == HISTORY
    with reporting_cluster(text_model, **settings) as cluster:
        assert [tiers(ask("one", "c")), tiers(ask("two", "b"))] == [{}, {}]
        assert tiers(ask("one", "a")) == {"folder": HISTORY}


def test_without_the_prefix_cache_nothing_is_reused_and_only_load_counts(text_model):
    with local_cluster(text_model, pools=TWO_LMS, prefix_cache=False) as cluster:
        responses = cluster.together([raw(history(11), max_tokens=200)] * 2)
        assert len({prefills(response)[0].replica for response in responses}) == 2
        assert computed(cluster.generate(raw(history(11)))) == HISTORY
        assert not any(len(peer.cache) for peer in lm_peers(cluster).values())


def test_in_e_p_d_a_chats_next_turn_computes_only_its_new_tokens(vision_model):
    with reporting_cluster(vision_model, "e-p-d") as cluster:
        tokens = history(12, 200)
        for turn in range(3):
            response = cluster.generate(raw(tokens, max_tokens=100))
            if turn:
                assert 40 < computed(response) <= 40 + 16
                assert tiers(response)["peer"] >= 100 - 16
                assert prefills(response)[0].replica.startswith("prefill")
            request = raw(tokens, max_tokens=100, cache_salt=f"turn {turn}")
            assert tokens_of(response) == tokens_of(cluster.generate(request))
            tokens = tokens + tokens_of(response) + history(turn, 40)


def streamed_tokens(pieces):
    return [token for piece in pieces for choice in piece.choices for token in choice.token_ids]


def drain_under_load(cluster, requests, pool):
    """Drains a replica while the requests stream. Returns each one's pieces."""
    cluster.token_seconds = 5e-3  # So that the streams outlast the drain's start.
    streams = [cluster.stream(request) for request in requests]
    answers = [[] for _ in streams]
    for stream, pieces in zip(streams, answers, strict=True):
        while len(streamed_tokens(pieces)) < 2:  # The second is decode's.
            pieces.append(next(stream))
    replicas = [replica for replica in cluster.launcher.replicas if replica.status().pool == pool]
    cluster.run(next(replica for replica in replicas if replica.services[-1].busy()).stop())
    cluster.token_seconds = 0
    return [[*pieces, *stream] for stream, pieces in zip(streams, answers, strict=True)]


@pytest.mark.parametrize("pool", ["decode", pytest.param("lm", marks=pytest.mark.promise)])
def test_scaling_from_two_to_one_under_load_computes_no_prompt_again(vision_model, pool):
    pools = {"encoder": {}, pool: {"replicas": 2}} | ({"prefill": {}} if pool == "decode" else {})
    options = {"temperature": 1, "max_tokens": 200, "low": True}
    requests = [
        question(f"Story {n}", picture(n), seed=n, logprobs=n == 1, **options) for n in range(4)
    ]
    with reporting_cluster(vision_model, pools=pools) as cluster:
        answers = drain_under_load(cluster, requests, pool)
        assert cluster.metric("moves_total") and not cluster.metric("resumes_total")
        expected = cluster.together(requests)
    for pieces, whole in zip(answers, expected, strict=True):
        usage = pieces[-1].usage
        assert computed(pieces[-1]) == usage.prompt_tokens - usage.cached_tokens
        assert joined(pieces) == joined([whole])


@pytest.mark.promise
def test_the_last_replica_finishes_its_streams_as_it_drains(text_model, uncached):
    request = raw(history(13, 20), max_tokens=300)
    with local_cluster(text_model) as cluster:
        slow_down(cluster)
        [pieces] = drain_under_load(cluster, [request], "lm")
        assert (cluster.metric("moves_total"), cluster.metric("resumes_total")) == (0, 0)
    assert streamed_tokens(pieces) == uncached(request)


@pytest.mark.parametrize("local_prefill_tokens", [pytest.param(0, marks=pytest.mark.slow), 32])
def test_a_stream_that_decode_preempts_computes_only_its_last_block_again(
    text_model, uncached, local_prefill_tokens
):
    request = raw(history(14, 200), max_tokens=400)
    with reporting_cluster(
        text_model, "e-p-d", local_prefill_tokens=local_prefill_tokens
    ) as cluster:
        scheduler = cluster.service("decode").scheduler

        def commit(*arguments, real=scheduler.commit):
            real(*arguments)
            if scheduler.running and len(scheduler.running[0].tokens) > 500:
                del scheduler.commit
                scheduler.preempt(scheduler.running[0])

        scheduler.commit = commit
        response = cluster.generate(request)
        assert cluster.metric("resumes_total") == 1
    assert 200 < computed(response) <= 200 + 16
    assert tokens_of(response) == uncached(request)
