"""Both clients, when their gateway is lost."""

import asyncio
import contextlib
import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_status import rpc_status

import triptych
from support import tiny
from support.cluster import eventually, local_cluster, paused, tokens_of
from support.fleet import relays
from support.processes import free_ports
from support.streams import joined
from triptych import AsyncClient, Client
from triptych.protos.v1 import inference_pb2 as api
from triptych.protos.v1 import inference_pb2_grpc
from triptych.services.config.topology import PoolId
from triptych.services.gateway.tasks.resume import ResumeToken
from triptych.services.replica.replica import Replica

SEEDED = {"temperature": 1, "seed": 1, "max_tokens": 6}
THINKING = tiny.TEXT_TEMPLATE.replace(
    "assistant:{% endif %}",
    "assistant:{% if think %}<think>\n{% else %}<think></think>{% endif %}{% endif %}",
)
WORDS = tiny.tokenizer(THINKING, added=["<think>", "</think>"])
POINT = {
    "type": "object",
    "properties": {"x": {"enum": ["left", "right"]}, "y": {"type": "boolean"}},
    "required": ["x", "y"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A model that can reason, with prefill and decode apart."""
    folder = tiny.write_text_model(tmp_path_factory.mktemp("thinking"), words=WORDS)
    with local_cluster(folder, "e-p-d", drain_seconds=0.2, log_requests=False) as cluster:
        yield cluster


class Breaker(inference_pb2_grpc.InferenceServicer):
    """Stands before a real gateway, and breaks each stream after so many pieces."""

    def __init__(self, cluster, pieces):
        self._cluster, self._pieces = cluster, pieces
        self.calls, self.errors = 0, {}  # A status and an ErrorDetail, by the call's number.
        self.change_request = self.change_piece = lambda _: None

    def GenerateStream(self, request, context):
        self.calls += 1
        if error := self.errors.get(self.calls):
            status = rpc_status.status_pb2.Status(code=error[0].value[0], message="why")
            status.details.add().Pack(api.ErrorDetail(**error[1]))
            context.abort_with_status(rpc_status.to_status(status))
        self.change_request(request)
        call = self._cluster.stream(request)
        try:
            for piece in itertools.islice(call, self._pieces):
                self.change_piece(piece)
                yield piece
        except grpc.RpcError as failure:
            context.abort_with_status(rpc_status.to_status(rpc_status.from_call(failure)))
        finally:
            call.cancel()
        context.abort(grpc.StatusCode.UNAVAILABLE, "broken")  # Even after the last piece.


@contextlib.contextmanager
def breaking(cluster, pieces=1, **options):
    """Yields a client and its Breaker. With two addresses, the client resumes with no pause."""
    with ThreadPoolExecutor(2) as threads:
        server, breaker = grpc.server(threads), Breaker(cluster, pieces)
        inference_pb2_grpc.add_InferenceServicer_to_server(breaker, server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with Client([address] * 2, **options) as client:
                yield client, breaker
        finally:
            server.stop(None).wait()


def whole(cluster, prompt, **options):
    with Client(cluster.address) as client:
        return joined([client.generate(prompt, **options)])


@contextlib.contextmanager
def slowed(cluster):
    """Spaces decode's steps, so that few pieces have several tokens and most places get a break."""
    runner = cluster.service("decode").runner
    runner.step = lambda *arguments, real=runner.step: time.sleep(0.02) or real(*arguments)
    try:
        yield
    finally:
        del runner.step


def through_breaks(cluster, prompt, pieces=1, **options):
    """Returns the choices and the usage, having checked them against an undisturbed answer."""
    with slowed(cluster), breaking(cluster, pieces) as (client, breaker):
        received = list(client.stream(prompt, **options))
    assert len(received) > 1 and breaker.calls == math.ceil(len(received) / pieces)
    options.setdefault("seed", ResumeToken.parse(received[0].resume_token).seed)
    assert joined(received) == whole(cluster, prompt, **options)
    return joined(received)


def test_an_unseeded_answer_with_penalties_and_logprobs_is_unchanged(own):
    options = {"temperature": 1, "max_tokens": 24, "ignore_eos": True, "frequency_penalty": 1}
    [choice], _ = through_breaks(own, "Go", logprobs=True, top_logprobs=2, **options)
    assert len(choice.logprobs) == 24


def test_text_that_was_held_back_comes_once_or_stops_the_answer(own):
    options = {"regex": "é€ab-é€ac-é€ad-!", "stop": ["é€ax", "é€ad"], "max_tokens": 60, "seed": 1}
    [choice], _ = through_breaks(own, "Go", **options)
    assert (choice.text, choice.stop_string) == ("é€ab-é€ac-", "é€ad")


def test_reasoning_and_the_schema_after_it_are_unchanged(own):
    options = {"chat_template_kwargs": {"think": True}, "json_schema": POINT, "max_tokens": 90}
    options |= {"logit_bias": {WORDS.convert_tokens_to_ids("</think>"): 5}, "seed": 1}
    [choice], usage = through_breaks(own, "Go", **options)
    assert choice.reasoning and usage["reasoning_tokens"] and choice.text.endswith("}")


def test_a_tool_call_keeps_its_one_id(own):
    options = {"tools": [{"name": "go", "parameters": POINT}], "tool_choice": "required"}
    [choice], _ = through_breaks(own, "Go", **options | SEEDED | {"max_tokens": 110})
    assert choice.tool_calls[0].arguments.endswith("}")


@pytest.mark.parametrize("pieces", [1, 4])
def test_each_choice_goes_on_from_its_own_place(own, pieces):
    options = SEEDED | {"n": 3, "max_tokens": 10, "stop_token_ids": range(50, 90)}
    choices, _ = through_breaks(own, "Go", pieces, **options)
    assert len({len(choice.token_ids) for choice in choices}) > 1


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_each_returned_prompt_comes_once(own, max_tokens):
    request = api.GenerateRequest(prompts=[{"text": "A red"}, {"text": "What is in it?"}])
    options = SEEDED | {"n": 2, "max_tokens": max_tokens, "prompt_logprobs": 1}
    choices, _ = through_breaks(own, request, **options)
    assert [choice.prompt.text for choice in choices] == ["A red"] * 2 + ["What is in it?"] * 2


def test_the_usage_counts_the_caches_as_the_request_first_found_them(cluster):
    prompt, options = [tiny.picture(4242), "Go"], SEEDED | {"max_tokens": 4, "ignore_eos": True}
    for is_new in (True, False):
        with slowed(cluster), breaking(cluster) as (client, _):
            usage = list(client.stream(prompt, cache_salt="resumed", **options))[-1].usage
        assert usage.encoded_units == usage.media_units * is_new
        assert (usage.cached_tokens == 0) == is_new


@contextlib.contextmanager
def first_piece_alone(cluster, client, prompt="Go"):
    """Yields a stream whose first piece has come, while decode is held."""
    with paused(cluster.service("decode").runner, "step"):
        stream = client.stream(prompt, **SEEDED)
        yield itertools.chain([next(stream)], stream)


def rest_after_first_piece(cluster, client, prompt="Go"):
    with first_piece_alone(cluster, client, prompt) as stream:
        pass
    return list(stream)


def test_a_handles_file_is_sent_when_a_resume_misses_it(cluster):
    with Client(cluster.address) as direct:
        handles = direct.encode([tiny.picture(7)])
    with breaking(cluster) as (client, breaker):
        missing = {"reason": "REASON_MEDIA_NOT_FOUND", "missing_media": [0]}
        breaker.errors[2], sent = (grpc.StatusCode.NOT_FOUND, missing), []
        breaker.change_request = lambda request: sent.append(request.messages[0].content[0])
        pieces = rest_after_first_piece(cluster, client, handles)
    assert joined(pieces) == whole(cluster, handles, **SEEDED)
    assert [part.HasField("image") for part in sent[:2]] == [False, True]


def test_only_a_resume_waits_for_a_full_gateway(own):
    full = grpc.StatusCode.RESOURCE_EXHAUSTED, {"reason": "REASON_OVERLOADED"}
    with breaking(own) as (client, breaker):
        breaker.errors = {1: full, 3: full}
        with pytest.raises(triptych.OverloadedError):
            next(client.stream("Go"))
        assert joined(rest_after_first_piece(own, client)) == whole(own, "Go", **SEEDED)


@pytest.mark.parametrize("call", [1, 2])
def test_a_gateways_own_unavailable_is_not_tried_again(own, call):
    """The request may be the one that felled the replicas."""
    with breaking(own) as (client, breaker):
        breaker.errors[call] = grpc.StatusCode.UNAVAILABLE, {"reason": "REASON_UNAVAILABLE"}
        with pytest.raises(triptych.UnavailableError, match="why"):
            rest_after_first_piece(own, client)
        assert breaker.calls == call


def test_a_resume_that_is_refused_is_a_lost_stream_and_no_fault_of_the_request(own):
    def change_prompt(request):
        request.messages[0].content[0].text += "!" * request.HasField("resume")

    with breaking(own) as (client, breaker):
        breaker.change_request = change_prompt
        with pytest.raises(triptych.UnavailableError, match="the prompt or a file has changed"):
            rest_after_first_piece(own, client)


@contextlib.contextmanager
def another_gateway(cluster, port=0):
    first = cluster.replica("gateway")
    gateway = Replica(first.settings, PoolId("", "other"), first.pool, cluster.launcher.directory)
    cluster.run(gateway.start("127.0.0.1", port))
    gateway.address = gateway.status().address
    try:
        yield gateway
    finally:
        cluster.run(gateway.stop(drain=False))


@pytest.fixture(params=["stops", "drains", "freezes"])
def doomed(request, own):
    """A second gateway, its address, and a function that loses it."""
    with another_gateway(own) as gateway, relays() as relay_to:
        if request.param == "freezes":
            relay = relay_to(int(gateway.address.rpartition(":")[2]))
            yield gateway, relay.address, relay.cut
        else:
            drain = request.param == "drains"
            yield gateway, gateway.address, lambda: own.run(gateway.stop(drain))


async def test_both_clients_take_running_and_new_calls_to_the_next_gateway(own, doomed):
    (gateway, address, lose), expected = doomed, whole(own, "Go", **SEEDED)
    options = {"address": [address, own.address], "silence_seconds": 3}
    with Client(**options) as client, Client(**options) as unused:
        async with AsyncClient(**options) as waiting:
            with first_piece_alone(own, client) as stream:
                awaited = waiting.stream("Go", **SEEDED)
                first = await anext(awaited)
                unary = asyncio.gather(
                    waiting.generate("Go", **SEEDED),
                    asyncio.to_thread(client.generate, "Go", **SEEDED),
                )
                await asyncio.to_thread(
                    eventually, lambda: gateway.services[0].load().requests_running == 4
                )
                await asyncio.to_thread(lose)
            assert joined([first, *[piece async for piece in awaited]]) == expected
            assert joined(list(stream)) == expected
            assert [joined([response]) for response in await unary] == [expected] * 2
            assert unused.model_info().name == "tiny"


def test_a_call_that_reaches_a_draining_gateway_goes_to_the_next(own):
    with another_gateway(own) as gateway:
        gateway.services[0].gateway.calls._admits_until = 0
        with Client([gateway.address, own.address]) as client:
            assert joined([client.generate("Go", **SEEDED)]) == whole(own, "Go", **SEEDED)
        with Client(gateway.address) as client, pytest.raises(triptych.UnavailableError) as raised:
            client.generate("Go")
        assert raised.value.code == "unavailable"


def test_a_stream_waits_for_its_only_gateway_to_come_back(own):
    [port] = free_ports(1)
    with Client(f"127.0.0.1:{port}") as client, ThreadPoolExecutor(1) as threads:
        with contextlib.ExitStack() as held, another_gateway(own, port):
            stream = held.enter_context(first_piece_alone(own, client))
        pieces = threads.submit(list, stream)
        with pytest.raises(triptych.UnavailableError):  # A new call does not wait.
            client.generate("Go")
        with another_gateway(own, port):
            assert joined(pieces.result()) == whole(own, "Go", **SEEDED)


@pytest.mark.parametrize("end", ["resume_seconds", "close"])
def test_a_stream_stops_waiting(own, end):
    with contextlib.ExitStack() as held:
        with another_gateway(own) as gateway:
            seconds = 0.3 if end == "resume_seconds" else 3600
            client = held.enter_context(Client(gateway.address, resume_seconds=seconds))
            stream = held.enter_context(first_piece_alone(own, client))
        if end == "close":
            threading.Timer(0.3, client.close).start()
        assert len(tokens_of(next(stream))) == 1
        with pytest.raises(triptych.UnavailableError):
            next(stream)


def test_a_client_needs_an_address():
    with pytest.raises(ValueError, match="at least one"):
        Client([])
