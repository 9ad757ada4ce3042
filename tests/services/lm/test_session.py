"""The LM protocol, spoken to a real replica as a gateway would."""

import asyncio
from unittest import mock

import grpc
import pytest

from support.cluster import local_cluster, question
from triptych.protos.internal import lm_pb2, lm_pb2_grpc
from triptych.services.lm_protocol.wire import WINDOW_TOKENS


@pytest.fixture(scope="module")
def cluster(text_model):
    with local_cluster(text_model) as cluster:
        yield cluster


@pytest.fixture
async def session(cluster):
    async with grpc.aio.insecure_channel(cluster.replica("lm").status().address) as channel:
        yield lm_pb2_grpc.LmStub(channel).Session()
    cluster.assert_idle()


def start(cluster, call, tokens, **changes):
    fields = {"tokens": [5, 6, call], "max_length": 3 + tokens}
    fields["compatibility_id"] = cluster.replica("lm").status().compatibility_id
    return lm_pb2.LmCommand(call=call, start=fields | changes)


def count_tokens(frame):
    return len(frame.token_ids) + sum(len(event.tokens.tokens) for event in frame.events)


def test_all_requests_share_one_stream(cluster):
    cluster.generate(question("First"))
    [before] = cluster.service("lm")._sessions
    cluster.together(question(f"Go {number}") for number in range(20))
    assert cluster.service("lm")._sessions == {before}


async def test_a_gateway_that_falls_behind_gets_the_rest_in_one_frame(cluster, session):
    await session.write(lm_pb2.LmCommands(commands=[start(cluster, n, 500) for n in range(1, 9)]))
    handled = received = 0
    while handled < WINDOW_TOKENS:
        frame = await session.read()
        handled, received = handled + len(frame.token_ids), received + count_tokens(frame)
    while cluster.service("lm").busy():  # The engine does not wait for the gateway.
        await asyncio.sleep(0.01)
    await session.write(lm_pb2.LmCommands(tokens_handled=handled))
    assert count_tokens(await session.read()) == 8 * 500 - received > 0


async def test_a_calls_seconds_come_with_each_chunk_of_its_prompt_and_each_token(
    cluster, session, monkeypatch
):
    engine = cluster.service("lm").engine
    monkeypatch.setattr(engine, "add", mock.Mock(wraps=engine.add))
    chunk = cluster.service("lm").runner.prefill_tokens
    prompt = [7] * (2 * chunk + 5)
    command = start(cluster, 1, len(prompt), max_length=len(prompt) + 4)
    command.start.tokens[:] = prompt
    await session.write(lm_pb2.LmCommands(commands=[command]))
    frames = []
    while sum(map(count_tokens, frames)) < 4:
        frames.append(await session.read())
    events = [event for frame in frames for event in frame.events]
    assert [event.WhichOneof("kind") for event in events[:3]] == [None, None, "tokens"]
    seconds = [event.work_seconds for event in events]
    seconds += [part for frame in frames for part in frame.token_seconds]
    assert len(seconds) == 2 + 4
    [sequence] = engine.add.call_args.args
    assert sum(seconds) == pytest.approx(sequence.work_seconds, rel=1e-5)
    assert sum(seconds) > 0


async def test_a_refused_call_ends_alone(cluster, session):
    commands = [start(cluster, 1, 5, compatibility_id="other"), start(cluster, 2, 10**6)]
    await session.write(lm_pb2.LmCommands(commands=[*commands, start(cluster, 3, 5)], confirm=True))
    frames = [await session.read()]
    assert frames[0].accepted == 3
    while sum(map(count_tokens, frames)) < 5:
        frames.append(await session.read())
    errors = {e.call: e.error.code for f in frames for e in f.events if e.HasField("error")}
    assert errors == {1: "UNAVAILABLE", 2: "INVALID_ARGUMENT"}


async def test_a_gateway_that_leaves_frees_all_its_calls(cluster, session):
    await session.write(lm_pb2.LmCommands(commands=[start(cluster, n, 2000) for n in (1, 2)]))
    await session.read()
    session.cancel()
    while cluster.service("lm").busy():
        await asyncio.sleep(0.01)
    cluster.assert_idle()
