"""The scheduler against a model of integers, whose tokens change if any KV is wrong."""

import random

import pytest

from support.drafts import UnreliableDrafter
from support.scheduler_harness import Harness, inputs_of, next_token, request, right_tokens
from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    AttentionWindow,
    DraftCosts,
    WindowPool,
)
from triptych.services.lm.events import (
    EmbeddingsExpected,
)
from triptych.services.lm.speculation import speculator


@pytest.mark.parametrize(
    ("role", "drafts"), [("lm", 0), ("prefill", 0), ("decode", 0), ("lm", 1), ("decode", 1)]
)
@pytest.mark.parametrize("kind", ["spliced", "cross", "recurrent", "windowed"])
@pytest.mark.parametrize("seed", range(40))
def test_any_interleaving_keeps_the_books_and_the_answers(seed, kind, role, drafts, monkeypatch):
    rng = random.Random(seed)
    drafter = UnreliableDrafter(right_tokens, seed)
    monkeypatch.setattr(speculator, "drafters_for", lambda _: [drafter])
    budget = (rng.choice([1, 3, 8]), rng.choice([1, 7, 64]), 5)
    blocks = rng.choice([10, 14, 40]) + 10 * (kind == "cross")
    slots = rng.choice([1, 3, 12]) * (kind == "recurrent")
    media, window = rng.choice([10, 45, 500]), None
    if kind == "windowed":
        size, step_tokens = rng.choice([5, 16, 35]), budget[1] + 20
        least = min(blocks, (size + step_tokens) // BLOCK_TOKENS + 2)
        window = AttentionWindow(size, chunked=seed % 5 == 0)
        window = WindowPool(window, least + rng.choice([0, 3, 30]), step_tokens)
    harness = Harness(blocks, media, budget, slots, drafts and DraftCosts(0.01), window)
    parts = [[1] * 16, [2] * 23, [3], [4] * 9, b"a", b"b", b"cd"]
    options = {
        "cross": kind == "cross",
        "bidirectional": kind == "windowed",
        "is_kv_producer": role == "prefill",
        "is_kv_consumer": role == "decode",
    }
    wanted = {}
    for _ in range(150):
        action, options["priority"] = rng.random(), rng.randint(-1, 1) * (seed % 2)
        if action < 0.15:
            prompt = rng.choices(parts, k=rng.randint(1, 5))
            # A stop token ends a sequence while the step after it may already be running.
            options["stop_tokens"] = frozenset([2] * (rng.random() < 0.3))
            options["grammar_matcher"] = object() if rng.random() < 0.05 else None
            if role == "decode":
                options["is_kv_consumer"] = rng.random() < 0.7
                options["max_local_prefill"] = None if options["is_kv_consumer"] else 20
            answer = rng.randint(1, 40) + options["is_kv_consumer"]
            sequence = request(*prompt, [5], answer=answer, **options)
            wanted[harness.add(sequence)] = len(sequence.tokens)
        elif action < 0.18 and wanted:
            cancelled = rng.choice(list(wanted))
            harness.scheduler.remove(cancelled)
            del wanted[cancelled]
        elif action < 0.2 and wanted:
            harness.step(failing := rng.choice(list(wanted)))
            if failing not in harness.done and failing.id not in harness.scheduler.sequences:
                del wanted[failing]
        elif action < 0.45 and harness.pending:
            harness.deliver(rng.randrange(len(harness.pending)))
        else:
            harness.step(ahead=rng.choice([0, 1, 20]))
    harness.settle(ahead=20 * (seed % 3 == 0))
    assert role != "decode" or not harness.asked
    if not drafts:  # Whatever has happened before, a lone answer runs ahead, except on prefill.
        harness.steps_ahead = 0
        harness.add(request([6] * 3, answer=9, is_kv_producer=role == "prefill"))
        harness.settle(ahead=20)
        assert bool(harness.steps_ahead) == (role != "prefill")
    assert bool(harness.accepted) == bool(drafts and slots != 1)
    assert harness.rejected or not drafts or slots

    assert not harness.scheduler.sequences
    assert harness.cache.blocks.used == harness.cache.encoder_cache.pinned_size == 0
    for sequence, prompt in wanted.items():
        assert sequence in harness.done
        assert sequence.cached_tokens < prompt + sequence.is_kv_consumer
        inputs = inputs_of(sequence, sequence.tokens)
        assert all(inputs[at] == next_token(inputs[:at]) for at in range(prompt, len(inputs)))
        assert len(inputs) <= sequence.max_length
        assert not sequence.stop_tokens & set(inputs[prompt + sequence.is_kv_consumer : -1])


def test_a_window_frees_old_blocks_and_a_prefix_needs_only_its_last_window():
    harness = Harness(blocks=100, budget=(8, 32, 32), window=WindowPool(AttentionWindow(32), 6, 32))
    first = harness.add(request([1] * 400, [2] * 400, answer=2))
    harness.settle()
    longer, branching = request([1] * 400, [2] * 400, [3]), request([1] * 400, [3])
    for sequence in (longer, branching):
        harness.add(sequence)
        harness.settle()
    assert harness.done == [first, longer, branching] and not harness.scheduler.preemptions
    assert (longer.cached_tokens, branching.cached_tokens) == (800, 0)


def test_priority_orders_admission_prefill_and_preemption():
    harness = Harness(blocks=9, budget=(8, 16, 16))
    background = harness.add(request([1] * 60, answer=60, priority=1))
    while background.num_generated_tokens < 3:
        harness.step()
    normal, urgent = (harness.add(request([n + 5] * 40, priority=n)) for n in (0, -1))
    assert [chunk.sequence_id for chunk in harness.step()] == [urgent.id]
    assert (background.preempted, normal.preempted) == (True, False)
    harness.settle()
    assert harness.done == [urgent, normal, background]


def test_prefill_runs_up_to_the_first_missing_unit_and_blocks_nobody():
    harness = Harness()
    waiting, text = harness.add(request([1] * 5, b"a", b"b", [2])), harness.add(request([3] * 9))
    while harness.step():
        pass
    assert (waiting.num_computed_tokens, harness.done) == (5, [text])
    harness.deliver()
    harness.step()
    assert waiting.num_computed_tokens == 25


def test_blocks_held_by_a_request_that_waits_for_media_go_to_one_that_can_run():
    harness = Harness(blocks=6)
    waiting = harness.add(request([1] * 64, b"a", [2]))
    harness.step()
    text = harness.add(request([3] * 70))
    while harness.step():
        pass
    assert harness.done == [text]
    harness.settle()
    assert waiting in harness.done


def test_units_under_a_cached_prefix_are_not_asked_for():
    harness = Harness(media=10)
    harness.add(request(b"a", b"b", [1] * 30))
    harness.settle()
    same, other = request(b"a", b"b", [1] * 20, [2]), request(b"c", b"b", [1] * 30)
    harness.add(same)
    harness.settle()
    assert (harness.asked, same.cached_tokens) == ([b"a", b"b"], 48)
    harness.add(other)
    harness.settle()
    assert other.cached_tokens == 0


def test_requests_that_arrive_together_share_their_prefill():
    harness, num_computed_tokens = Harness(), 0
    for ending in range(4):
        harness.add(request([1] * 320, [ending], answer=1))
    while chunks := harness.step():
        num_computed_tokens += sum(len(chunk.tokens) for chunk in chunks)
    assert num_computed_tokens == 320 + 4


def test_a_long_prompt_neither_stalls_streams_nor_holds_up_a_short_one():
    harness = Harness()
    stream = harness.add(request([1], answer=100))
    harness.step()
    long, short = harness.add(request([2] * 900)), harness.add(request([3] * 6))
    sizes = {chunk.sequence_id: len(chunk.tokens) for chunk in harness.step()}
    assert sizes == {stream.id: 1, short.id: 6, long.id: 10}


def test_recurrent_state_resumes_after_a_file_and_at_a_prompts_end():
    harness = Harness(slots=8)
    harness.add(request([1] * 20, b"a", [2] * 60))
    harness.settle()
    later = [
        request([1] * 20, b"a", *rest) for rest in ([[2] * 60, [3] * 30], [[2] * 40, [4] * 30])
    ]
    for sequence in later:
        harness.add(sequence)
    harness.settle()
    assert [sequence.cached_tokens for sequence in later] == [96, 32]


def test_a_snapshot_is_never_taken_of_a_state_that_has_run_ahead():
    harness = Harness(slots=8)
    first = harness.add(request([1] * 250, answer=20))
    harness.settle(ahead=20)
    assert harness.steps_ahead
    later = harness.add(request(first.tokens))
    harness.settle()
    assert later.cached_tokens == 256


def test_a_sequence_that_waits_for_blocks_already_names_its_missing_units():
    harness = Harness(blocks=8, media=10)
    harness.add(request(b"a", [1] * 20))
    harness.settle()
    harness.add(request([2] * 100, answer=20))
    harness.step()
    waiting = harness.add(request(b"a", [1] * 20, b"b", b"c", [3]))
    [(_, event)] = harness.scheduler.outbox
    assert isinstance(event, EmbeddingsExpected)
    assert [unit.mm_hash for unit in event.units] == [b"b", b"c"]
    harness.step()
    assert harness.scheduler.waiting == [waiting]


def test_prefill_announces_each_chunks_blocks_but_none_while_it_waits_for_media():
    harness = Harness(budget=(8, 32, 32))
    sequence = harness.add(request([1] * 40, b"a", [2] * 70, is_kv_producer=True))
    while harness.step():
        assert not harness.leased
    harness.deliver()
    counts = []
    while harness.step():
        counts.append(len(harness.leased[sequence]))
    assert counts == [2, 4, 9]
