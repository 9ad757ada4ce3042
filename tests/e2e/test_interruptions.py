"""Cancellation and faults in each stage. Every cluster checks its blocks and leases as it ends."""

import asyncio
import contextlib
import json
import socket
import threading

import grpc
import httpx
import pytest
import torch

from support.cluster import eventually, local_cluster, paused, question, tokens_of
from support.tiny import picture
from triptych.services.gateway.pipeline.lm_session import LmCall

PAIRS = {role: {"replicas": 2} for role in ("encoder", "prefill", "decode")}


def hold_transfers(cluster, monkeypatch, hold):
    transports = cluster.replica("decode").transports
    read = transports.read

    async def held(*arguments):
        monkeypatch.setattr(transports, "read", read)
        await hold()
        await read(*arguments)

    monkeypatch.setattr(transports, "read", held)


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
@pytest.mark.parametrize("stage", ["encoder", "prefill", "decode"])
def test_an_abandoned_request_stops_in_every_stage(cluster, reference, stage, ending):
    cancelled = 'requests_total{outcome="cancelled"}'
    salt = f"abandoned in {stage} by {ending}"
    cancelled_before = cluster.metric(cancelled)
    blocks_before = cluster.gauge("kv_blocks_cached")
    units_before = cluster.gauge("units_encoded")
    runner = cluster.service(stage).runner
    with paused(runner, "encode" if stage == "encoder" else "step") as entered:
        request = question(picture(20), max_tokens=1500, cache_salt=salt)
        call = cluster.stream(request, timeout=2 if ending == "deadline" else None)
        if ending == "cancel":
            assert entered.wait(60)
            call.cancel()
        eventually(lambda: cluster.metric(cancelled) > cancelled_before)
        eventually(lambda: not any(s.busy() for r in cluster.launcher.replicas for s in r.services))
    cluster.assert_idle()
    assert cluster.gauge("kv_blocks_cached") - blocks_before < 45
    if stage == "encoder":
        assert cluster.gauge("units_encoded") - units_before <= 1
    response = cluster.generate(question(picture(21), max_tokens=5, cache_salt=salt))
    assert tokens_of(response) == reference.greedy([("user", [picture(21)])], 5)[1]


def test_cancelling_during_the_transfer_ends_the_lease(cluster, monkeypatch):
    hold_transfers(cluster, monkeypatch, asyncio.Event().wait)
    call = cluster.stream(question(picture(22)))
    eventually(lambda: cluster.service("decode").scheduler.cache.blocks.used)
    assert cluster.gauge("kv_leases") == 1
    call.cancel()


def test_a_request_never_sees_the_picture_of_one_that_was_cancelled(cluster, reference):
    with paused(cluster.service("encoder").runner, "encode") as entered:
        first = cluster.generate.future(question(picture(29)))
        assert entered.wait(60)
        first.cancel()
        second = cluster.generate.future(question(picture(30), max_tokens=5))
    assert tokens_of(second.result()) == reference.greedy([("user", [picture(30)])], 5)[1]


def test_a_shared_encoding_outlives_its_first_waiter(cluster):
    before = cluster.gauge("units_encoded")
    with paused(cluster.service("encoder").runner, "encode") as entered:
        first = cluster.generate.future(question("First", picture(23)))
        assert entered.wait(60)
        second = cluster.generate.future(question("Second", picture(23)))
        shared = cluster.service("gateway").gateway.model.coordinator._shared
        eventually(lambda: all(encoding.waiters == 2 for encoding in list(shared.values())))
        first.cancel()
        eventually(lambda: cluster.service("gateway").gateway.model.requests == 1)
    assert len(tokens_of(second.result())) == 12
    assert cluster.gauge("units_encoded") - before == 7


@pytest.mark.parametrize("stream", [False, True])
def test_an_http_client_that_leaves_stops_its_request(cluster, stream):
    messages = [{"role": "user", "content": "Go"}]
    body = json.dumps({"messages": messages, "stream": stream, "ignore_eos": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with paused(cluster.service("decode").runner, "step") as entered:
        with socket.create_connection(("127.0.0.1", httpx.URL(cluster.url).port)) as connection:
            connection.sendall((head + body).encode())
            assert entered.wait(60)
        eventually(lambda: not cluster.service("decode").busy())


@pytest.mark.parametrize("renewed", [True, False])
def test_a_lease_lasts_only_while_it_is_renewed(vision_model, monkeypatch, renewed):
    request = question(picture(24))
    with local_cluster(vision_model, "e-p-d", lease_seconds=1.5) as cluster:
        if not renewed:
            monkeypatch.setattr(LmCall, "keep_renewing_lease", lambda *_: None)
        hold_transfers(cluster, monkeypatch, lambda: asyncio.sleep(3))
        answer = tokens_of(cluster.generate(request))
        assert cluster.metric("resumes_total") == (0 if renewed else 1)
        assert answer == tokens_of(cluster.generate(request))


def test_an_embedding_of_the_wrong_shape_is_encoded_again(cluster, monkeypatch, reference):
    reader, wrong = cluster.service("prefill").embeddings, [torch.ones(1, 48)]

    async def wrong_once(*arguments, real=reader.read):
        return wrong.pop() if wrong else await real(*arguments)

    monkeypatch.setattr(reader, "read", wrong_once)
    response = cluster.generate(question(picture(25), max_tokens=5))
    assert response.usage.encoded_units == 8
    assert tokens_of(response) == reference.greedy([("user", [picture(25)])], 5)[1]


def test_a_request_that_breaks_a_step_fails_alone(cluster, monkeypatch):
    runner = cluster.service("decode").runner
    step = runner.step

    def fragile(chunks, media):
        if any(chunk.sampling_params.seed == 13 and chunk.start > 40 for chunk in chunks):
            raise RuntimeError("poisoned")
        return step(chunks, media)

    requests = [question("Go", seed=seed, max_tokens=200) for seed in (1, 13)]
    expected = tokens_of(cluster.generate(requests[0]))
    monkeypatch.setattr(runner, "step", fragile)
    good, bad = map(cluster.generate.future, requests)
    assert tokens_of(good.result()) == expected
    assert (bad.code(), "poisoned" in bad.details()) == (grpc.StatusCode.INTERNAL, True)


@pytest.mark.parametrize("role", ["encoder", "prefill", "decode"])
def test_a_request_goes_on_when_its_replica_stops(vision_model, role):
    request = question(picture(27), temperature=1, seed=4, max_tokens=60, logprobs=True)
    with local_cluster(vision_model, pools=PAIRS) as cluster:
        replicas = [r for r in cluster.launcher.replicas if r.pool.role == role]
        with contextlib.ExitStack() as stack:
            method = "encode" if role == "encoder" else "step"
            entered = [stack.enter_context(paused(r.services[0].runner, method)) for r in replicas]
            call = cluster.generate.future(request)
            [victim, *_] = eventually(
                lambda: [r for r, e in zip(replicas, entered, strict=True) if e.is_set()]
            )
            stopping = threading.Thread(target=cluster.kill, args=[victim.status().id])
            stopping.start()
            eventually(lambda: not victim.services[0].busy())
        stopping.join()
        assert call.result().choices == cluster.generate(request).choices
        assert victim.status().id not in {
            s.replica for s in call.result().stages if s.name not in ("read", "transfer")
        }


def test_without_a_pool_the_gateway_is_not_ready_and_says_why(vision_model):
    with local_cluster(vision_model, replica_wait_seconds=0.2) as cluster:
        cluster.kill("encoder")
        with pytest.raises(grpc.RpcError, match="no encoder replica"):
            cluster.generate(question(picture(28)))
        assert httpx.get(f"{cluster.url}/health/ready").status_code == 503
        assert len(tokens_of(cluster.generate(question("Text needs no encoder")))) == 12
