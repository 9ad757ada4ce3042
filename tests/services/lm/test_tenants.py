"""Fairness on the engine itself, with a model of integers and a clock that counts rows."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from support.scheduler_harness import Harness, inputs_of, next_token, request
from triptych.runners.interface.kv_cache import RecurrentPool
from triptych.services.lm.preemption import TURN_SECONDS
from triptych.services.lm.tenants import MAX_CREDIT_SECONDS
from triptych.services.runtime.fairness import Share

SEATS = 6
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]


@dataclass(frozen=True)
class Shape:
    prompt: int
    answer: int


LONG_PROMPTS = Shape(prompt=120, answer=2)
LONG_ANSWERS = Shape(prompt=6, answer=60)


class Client:
    """Keeps a number of requests open, and replaces each one as it ends."""

    def __init__(self, harness, rng, role, share, shape, streams):
        self.share = share
        self.sent = []
        self._harness = harness
        self._rng = rng
        self._role = role
        self._shape = shape
        self._open = [self._send() for _ in range(streams)]

    @property
    def seconds(self):
        return sum(sequence.work_seconds for sequence in self.sent)

    def replace_ended(self):
        present = self._harness.scheduler.sequences
        self._open = [each if each.id in present else self._send() for each in self._open]

    def _send(self):
        length = self._rng.randint(self._shape.prompt // 2, self._shape.prompt)
        answer = self._rng.randint(self._shape.answer // 2, self._shape.answer) + 1
        prompt = self._rng.choices(range(1, 100), k=length)
        self.sent.append(add(self._harness, self._role, prompt, answer, self.share))
        return self.sent[-1]


def add(harness, role, prompt, answer, share):
    sequence = request(
        prompt,
        answer=answer,
        share=share,
        is_kv_producer=role == "prefill",
        is_kv_consumer=role == "decode",
    )
    return harness.add(sequence)


def run(harness, clients, steps, ahead=0):
    for _ in range(steps):
        harness.step(ahead=ahead)
        for client in clients:
            client.replace_ended()
        while harness.pending:
            harness.deliver()


def assert_answers_are_right(sequences):
    """`next_token` is a function of a sequence's own tokens, whatever ran beside it."""
    for sequence in sequences:
        inputs = inputs_of((), sequence.tokens)
        answer = range(sequence.prompt_length, len(inputs))
        assert all(inputs[at] == next_token(inputs[:at]) for at in answer)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scarce", ["seats", "blocks"])
@pytest.mark.parametrize(
    ("role", "flood", "others"),
    [
        ("lm", LONG_PROMPTS, LONG_ANSWERS),
        ("lm", LONG_ANSWERS, LONG_PROMPTS),
        ("prefill", LONG_PROMPTS, LONG_PROMPTS),
        ("decode", LONG_ANSWERS, LONG_ANSWERS),
    ],
    ids=["lm-prompts", "lm-answers", "prefill", "decode"],
)
def test_tenants_keep_their_weighted_shares_under_a_flood(role, flood, others, scarce, seed):
    rng = random.Random(seed)
    if scarce == "seats":
        harness = Harness(blocks=100, budget=(SEATS, 32, 8))
    else:
        harness = Harness(blocks=24, budget=(100, 32, 8))
    clients = [Client(harness, rng, role, Share("flood", 1, priority=-1), flood, 10 * SEATS)]
    run(harness, clients, 20)
    for name in ("a", "b"):
        share = Share(name, weight=rng.choice([1, 2, 3]))
        clients.append(Client(harness, rng, role, share, others, 2 * SEATS))
    before = [client.seconds for client in clients]
    started = harness.seconds
    while harness.seconds < started + 40:
        run(harness, clients, 1, ahead=20 if seed % 2 else 0)

    total_weight = sum(client.share.weight for client in clients)
    for client, earlier in zip(clients, before, strict=True):
        due = (harness.seconds - started) * client.share.weight / total_weight
        assert client.seconds - earlier == pytest.approx(due, rel=0.1)
        assert_answers_are_right(client.sent)
    if scarce == "seats" and role == "decode":
        assert not harness.scheduler.preemptions
    assert harness.scheduler.preemptions < len(harness.done)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("role", ["lm", "prefill", "decode"])
def test_no_request_starves_under_an_endless_flood(role, seed):
    rng = random.Random(seed)
    harness = Harness(blocks=rng.choice([16, 60]), budget=(rng.choice([1, 3, SEATS]), 32, 8))
    flood = Share("flood", weight=rng.choice([1, 4]))
    clients = [Client(harness, rng, role, flood, Shape(prompt=20, answer=6), streams=20)]
    run(harness, clients, 10)
    watched = [add(harness, role, [1] * 230, 5, share) for share in (flood, Share("other"))]
    many = Share(flood.tenant, flood.weight, request_id="many")
    watched += [add(harness, role, [2] * 20, 5, many) for _ in range(12)]
    for _ in range(3000):
        run(harness, clients, 1)
        if not any(sequence.id in harness.scheduler.sequences for sequence in watched):
            break
    assert all(sequence in harness.done for sequence in watched)
    assert_answers_are_right(watched)


@pytest.mark.parametrize("tenant", ["heavy", "light"])
@pytest.mark.parametrize("role", ["lm", "decode"])
@pytest.mark.parametrize(
    "limits",
    [
        {"blocks": 100, "budget": (8, 64, 16)},
        {"blocks": 12, "budget": (100, 64, 16)},
        {"blocks": 100, "budget": (8, 64, 16), "recurrent": RecurrentPool(8)},
    ],
    ids=["seats", "blocks", "slots"],
)
def test_a_light_request_waits_for_no_step_behind_many_choices(limits, role, tenant):
    harness = Harness(**limits)
    chats = [Share("heavy", request_id=name) for name in ("first", "second")]
    heavy = [add(harness, role, [1] * 3, 12, share) for share in chats for _ in range(16)]
    run(harness, [], 5)
    light = add(harness, role, [2] * 3, 4, Share(tenant, request_id="light"))
    run(harness, [], 1)
    assert light.queue_seconds == 0
    run(harness, [], 3)
    assert light in harness.done
    has_spare_blocks = limits["blocks"] == 100 and "recurrent" not in limits
    assert harness.scheduler.preemptions == (0 if has_spare_blocks else 1)
    harness.settle()
    assert Counter(harness.done) == Counter([light, *heavy])
    assert_answers_are_right([light, *heavy])


def test_requests_of_like_size_keep_their_order_and_displace_nobody():
    harness = Harness(budget=(4, 64, 16))
    shares = [Share(request_id=name) for name in "abc"]
    sequences = [add(harness, "lm", [1] * 3, 5, share) for share in shares for _ in range(8)]
    harness.settle()
    assert harness.done == sequences


def test_a_light_prompt_takes_blocks_from_leases_that_wait_for_decode():
    harness = Harness(blocks=8)
    for token in range(8):
        add(harness, "prefill", [token] * 30, 5, Share("flood"))
    while harness.step():
        pass
    light = add(harness, "prefill", [9] * 30, 5, Share("light"))
    assert list(harness.step()) == [light.id]
    assert harness.scheduler.preemptions == 1


@pytest.mark.parametrize("tenant", ["heavy", "light"])
def test_one_picture_passes_a_long_document_into_the_encoder_cache(tenant):
    harness = Harness(media=40)
    harness.add(request(*(bytes([page]) for page in range(20)), [1], share=Share("heavy")))
    harness.step()
    harness.add(request(b"z", [1], share=Share(tenant)))
    harness.settle()
    assert harness.asked.index(b"z") <= 3


def test_waiting_for_another_stage_earns_only_bounded_credit():
    harness = Harness()
    stalled = harness.add(request(b"a", [1], share=Share("stalled")))
    busy = harness.add(request([2], answer=1200, share=Share("busy")))
    while harness.seconds < MAX_CREDIT_SECONDS + 4 * TURN_SECONDS:
        harness.step()
    tenants = harness.scheduler.tenants
    credit = tenants.of(stalled).seconds_behind(tenants.of(busy))
    assert credit == pytest.approx(MAX_CREDIT_SECONDS, abs=TURN_SECONDS)


@pytest.mark.parametrize("ahead", [0, 20])
def test_the_sequences_seconds_add_up_to_the_time_of_the_steps(ahead):
    harness = Harness()
    sequences = [harness.add(request([n] * 50 * n, answer=30)) for n in (1, 2, 3)]
    harness.settle(ahead)
    assert sum(each.work_seconds for each in sequences) == pytest.approx(harness.seconds)
    assert sequences[0].work_seconds < sequences[2].work_seconds
