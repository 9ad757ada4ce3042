"""Answers that meet the end of the context, which may be shorter after a replica is lost."""

import queue
import threading
from functools import partial

import grpc
import pytest

from support.cluster import eventually, local_cluster, paused, question, tokens_of
from support.streams import joined
from triptych.protos.v1 import inference_pb2 as api

CONTEXT = 96


@pytest.fixture(scope="module")
def short(text_model):
    with local_cluster(text_model, "epd", context_length=CONTEXT) as cluster:
        yield cluster


@pytest.mark.parametrize(("max_tokens", "context_full"), [(5, False), (32_000, True), (None, True)])
def test_max_tokens_can_be_cut_to_the_context(short, max_tokens, context_full):
    request = question("Go", max_tokens=max_tokens)
    request.fit_max_tokens = True
    response = short.generate(request)
    [choice] = response.choices
    assert choice.finish_reason == api.FINISH_REASON_LENGTH
    assert choice.context_full == context_full
    room = CONTEXT - response.usage.prompt_tokens
    assert len(choice.token_ids) == (room if context_full else max_tokens)


def test_what_cannot_be_cut_to_fit_is_refused(short):
    long_prompt = question("z" * CONTEXT)
    long_prompt.fit_max_tokens = True
    for request in (long_prompt, question("Go", max_tokens=CONTEXT)):
        with pytest.raises(grpc.RpcError, match=f"exceed the context length of {CONTEXT}"):
            short.generate(request)


def shorten(cluster, name, context_length):
    """Makes a replica one that had memory for only so long a context."""
    cluster.service(name).runner.context_length = context_length

    def reported():
        [replica] = [r for r in cluster.status().replicas if r.id == name]
        return replica.gauges["context_length"] == context_length

    eventually(reported)


def ids_of(cluster, role):
    return [replica.id for replica in cluster.status().replicas if replica.role == role]


@pytest.mark.parametrize(("max_tokens", "room"), [(None, 40), (60, 40), (None, 8)])
def test_an_answer_ends_with_the_context_of_the_replica_that_takes_it_over(
    text_model, max_tokens, room
):
    """The answer has 20 tokens when its replica is lost, and keeps them if the room is less."""
    pools = {"lm": {"replicas": 2}}
    with local_cluster(
        text_model, "epd", pools, context_length=CONTEXT, speculate=False
    ) as cluster:
        request = question("Go", max_tokens=max_tokens)
        whole = cluster.generate(request)
        length = whole.usage.prompt_tokens
        reached = queue.Queue()
        released = threading.Event()

        def hold(name, step, chunks, media):
            if chunks[0].end >= length + 20 and not released.is_set():
                reached.put(name)
                released.wait()
            return step(chunks, media)

        for name in ids_of(cluster, "lm"):
            runner = cluster.service(name).runner
            runner.step = partial(hold, name, runner.step)
        stream = cluster.stream(request)
        lost = reached.get(timeout=60)
        [survivor] = set(ids_of(cluster, "lm")) - {lost}
        shorten(cluster, survivor, length + room)
        killing = threading.Thread(target=cluster.kill, args=[lost])
        killing.start()
        eventually(lambda: cluster.metric("resumes_total"))
        released.set()
        killing.join()
        [choice], _ = joined(list(stream))
    assert list(choice.token_ids) == tokens_of(whole)[: max(room, 20)]
    assert choice.finish_reason == api.FINISH_REASON_LENGTH
    assert choice.context_full


def test_a_prompt_is_handed_off_to_a_decode_replica_with_a_shorter_context(text_model):
    pools = {"prefill": {}, "decode": {"replicas": 2}}
    with local_cluster(text_model, "e-p-d", pools, context_length=CONTEXT) as cluster:
        request = question("Go", max_tokens=None)
        lost, survivor = ids_of(cluster, "decode")
        with paused(cluster.service("prefill").scheduler, "schedule") as entered:
            call = cluster.generate.future(request)
            assert entered.wait(60)
            shorten(cluster, survivor, CONTEXT - 10)
            cluster.kill(lost)
            eventually(lambda: any(r.state == "unreachable" for r in cluster.status().replicas))
        usage = call.result().usage
    assert usage.prompt_tokens + usage.completion_tokens == CONTEXT - 10


@pytest.mark.parametrize("finished", [False, True])
def test_a_stream_from_a_longer_context_is_resumed_and_ends(short, finished):
    request = question("Go", max_tokens=None)
    request.resume.token = next(short.stream(request)).resume_token
    request.resume.choices.add(token_ids=[50] * CONTEXT, finished=finished)
    rest = short.generate(request)
    ends = [(list(choice.token_ids), choice.finish_reason) for choice in rest.choices]
    assert ends == ([] if finished else [([], api.FINISH_REASON_LENGTH)])
    assert rest.usage.completion_tokens == CONTEXT
