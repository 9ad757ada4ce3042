"""What a new version of a model serves, and when the one that it has replaced closes."""

import asyncio

import pytest

from support.cluster import eventually, local_cluster, paused, question, tokens_of
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.task import Task
from triptych.services.gateway.tasks.handler import TaskHandler
from triptych.services.gateway.tasks.registry import TASKS, TaskEntry
from triptych.services.runtime.directory import WantedModel


@pytest.fixture(scope="module")
def own_cluster(text_model):
    with local_cluster(text_model) as cluster:
        yield cluster


async def switch(cluster):
    """Returns a list that gains an entry when the old model has closed."""
    gateway = cluster.service("gateway").gateway
    closed = []
    gateway.model._closing.callback(closed.append, True)
    slot = gateway.models.first
    await slot.switch_to(slot.open_version(WantedModel(slot.settings), "this node"))
    return closed


async def settle():
    """Runs what is ready on the event loop, and waits for no timer."""
    for _ in range(10):
        await asyncio.sleep(0)


def test_an_idle_model_closes_at_the_switch(own_cluster):
    async def scenario():
        closed = await switch(own_cluster)
        await settle()
        assert closed and not own_cluster.service("gateway").gateway.models.first.old

    own_cluster.run(scenario())


def test_a_busy_model_closes_when_its_last_request_ends(own_cluster):
    async def scenario():
        old = own_cluster.service("gateway").gateway.model
        with old.in_use():
            with old.in_use():
                closed = await switch(own_cluster)
            await settle()
            assert not closed
        await settle()
        assert closed

    own_cluster.run(scenario())


def test_a_request_ends_on_the_model_that_it_began_on(own_cluster):
    with paused(own_cluster.service("lm").runner, "step") as entered:
        call = own_cluster.generate.future(question("Hi"))
        assert entered.wait(60)
        closed = own_cluster.run(switch(own_cluster))
        assert (own_cluster.gauge("old_requests"), closed) == (1, [])
    assert tokens_of(call.result()) == tokens_of(own_cluster.generate(question("Hi")))
    eventually(lambda: closed)


def test_a_model_that_is_used_again_before_it_could_close_stays_open(own_cluster):
    async def scenario():
        old = own_cluster.service("gateway").gateway.model
        with old.in_use():
            closed = await switch(own_cluster)
            await settle()
        with old.in_use():
            await settle()
            assert not closed
        await settle()
        assert closed

    own_cluster.run(scenario())


def test_a_task_needs_only_a_handler_and_an_entry(own_cluster):
    class Greeter(TaskHandler):
        def open(self):
            self.greeting = f"{self.info.name} greets"

        async def greet(self, request, ctx):
            return f"{self.greeting} {request.prompt.text} at priority {ctx.share.priority}"

    async def scenario():
        await switch(own_cluster)
        async with own_cluster.service("gateway").gateway.calls.begin({}) as call:
            return await call.run(greet, api.GenerateRequest(prompt={"text": "you"}, priority=3))

    greet = TaskEntry(Task.GENERATE, Greeter, Greeter.greet)
    try:
        assert own_cluster.run(scenario()) == "tiny greets you at priority 3"
    finally:
        TASKS.remove(greet)
