"""The scheduler against a model of integers, whose tokens change if any KV is wrong."""

import random
import zlib

import pytest

from triptych.runners.request import BLOCK_TOKENS, Draw, Item, Sampled, Unit
from triptych.services.lm.block_pool import BlockPool
from triptych.services.lm.encoder_cache import EncoderCache
from triptych.services.lm.scheduler import Budget, Scheduler
from triptych.services.lm.sequence import Held, Lost, Needs, Reserved, Sequence, Token
from triptych.services.lm.slots import Snapshots


def inputs_of(sequence, tokens):
    """A placeholder's input is its unit's hash."""
    inputs = list(tokens)
    for unit in sequence.units:
        for at in range(unit.start, 1 if sequence.cross_blocks else unit.end):
            inputs[at] = (
                (*inputs[at], unit.mm_hash) if isinstance(inputs[at], tuple) else (unit.mm_hash,)
            )
    return inputs


def next_token(kv):
    return zlib.crc32(repr(kv).encode()) % 5 + 1


def request(*parts, answer=5, cross=False, **options):
    """A part is a list of tokens, or 20 tokens that read a unit for each of so many bytes."""
    tokens, items = [], []
    for part in parts:
        if isinstance(part, bytes):
            span = (0, 1 << 30) if cross else (len(tokens), len(tokens) + 20)
            items.append(
                Item(tuple(Unit(bytes([byte]), *span, 20) for byte in part), (len(tokens),))
            )
        tokens += [0] * 20 if isinstance(part, bytes) else part
    options["cross_blocks"] = cross * sum(len(item.units) for item in items)
    return Sequence(tokens, tuple(items), Draw(), len(tokens) + answer, **options)


class Harness:
    def __init__(self, blocks=100, media=1000, budget=(8, 64, 16), slots=0):
        self.scheduler = Scheduler(
            BlockPool(blocks),
            EncoderCache(media),
            Budget(*budget),
            Snapshots(slots) if slots else None,
        )
        self.slots, self.asked, self.pending, self.done = {}, [], [], []
        self.states = {}  # Recurrent state, as the list of inputs that it has taken in.

    def copy_states(self):
        for source, target in self.scheduler.slots.take_copies():
            self.states[target] = [] if source is None else self.states.get(source)

    def add(self, sequence):
        self.scheduler.add(sequence)
        return sequence

    def slot(self, table, position):
        return table[position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def step(self, failing=None):
        scheduler, results = self.scheduler, {}
        chunks = scheduler.schedule()
        self.copy_states()
        for chunk in chunks:
            sequence = scheduler.sequences[chunk.sequence_id]
            inputs = inputs_of(sequence, sequence.tokens)
            for index in chunk.absorbs:
                mm_hash = sequence.units[index].mm_hash
                assert mm_hash in scheduler.media.embeddings
                self.slots[chunk.cross_table[index], 0] = mm_hash
            if not chunk.tokens:
                continue
            if sequence.cross_blocks:
                absorbed = [self.slots[block, 0] for block in chunk.cross_table]
                assert absorbed == [unit.mm_hash for unit in sequence.units]
            if sequence.slot is not None:
                assert self.states[chunk.slot] == inputs[: chunk.start]
                self.states[chunk.slot] = inputs[: chunk.end]
            for at in range(chunk.start, chunk.end):
                if isinstance(inputs[at], tuple) and not sequence.cross_blocks:
                    assert scheduler.media.embeddings.keys() >= set(inputs[at])
                assert scheduler.blocks.users(self.slot(chunk.block_table, at)[0]) == 1
                self.slots[self.slot(chunk.block_table, at)] = inputs[at]
            kv = [self.slots[self.slot(chunk.block_table, at)] for at in range(chunk.end)]
            assert kv == inputs[: chunk.end]
            if chunk.draw:
                results[sequence.id] = Sampled(next_token(kv))
            if sequence is failing:
                results[sequence.id] = RuntimeError()
        scheduler.commit(chunks, results)
        self.copy_states()
        for sequence, event in scheduler.events:
            if isinstance(event, Needs):
                self.asked += [unit.mm_hash for unit in event.units]
                self.pending += [(sequence, unit) for unit in event.units]
            elif isinstance(event, Reserved | Held):
                self.pending.append((sequence, event))
            if isinstance(event, Held | Lost) or (isinstance(event, Token) and event.last):
                self.done.append(sequence)
        scheduler.events.clear()
        scheduler.audit()
        assert scheduler.media.size <= max(20, scheduler.media.capacity) + 20
        return chunks

    def deliver(self, index=0):
        sequence, what = self.pending.pop(index)
        if isinstance(what, Unit):
            self.scheduler.media.put(what.mm_hash, "embedding")
        elif isinstance(what, Held):
            self.scheduler.remove(sequence)
        elif sequence.awaits_kv:
            inputs = inputs_of(sequence, sequence.tokens)
            for at in range(what.start, len(inputs) - 1):
                self.slots[self.slot(sequence.block_table, at)] = inputs[at]
            for block, unit in zip(sequence.cross_table, sequence.units, strict=False):
                self.slots[block, 0] = unit.mm_hash
            self.states[sequence.slot] = inputs[:-1]
            self.scheduler.imported(sequence)

    def settle(self):
        """Like the engine, it takes a step with no chunks to mean that it must wait for news."""
        for _ in range(5000):
            if not self.step():
                if not self.pending:
                    return
                self.deliver()
        pytest.fail("livelock")


@pytest.mark.parametrize("role", ["lm", "prefill", "decode"])
@pytest.mark.parametrize("kind", ["spliced", "cross", "recurrent"])
@pytest.mark.parametrize("seed", range(40))
def test_any_interleaving_keeps_the_books_and_the_answers(seed, kind, role):
    rng = random.Random(seed)
    budget = (rng.choice([1, 3, 8]), rng.choice([1, 7, 64]), 5)
    blocks = rng.choice([10, 14, 40]) + 10 * (kind == "cross")
    slots = rng.choice([1, 3, 12]) * (kind == "recurrent")
    harness = Harness(blocks, rng.choice([10, 45, 500]), budget, slots)
    parts = [[1] * 16, [2] * 23, [3], [4] * 9, b"a", b"b", b"cd"]
    options = {
        "cross": kind == "cross",
        "hands_off": role == "prefill",
        "imports": role == "decode",
    }
    wanted = {}
    for _ in range(150):
        action, options["priority"] = rng.random(), rng.randint(-1, 1) * (seed % 2)
        if action < 0.15:
            prompt = rng.choices(parts, k=rng.randint(1, 5))
            sequence = request(*prompt, [5], answer=rng.randint(1, 40), **options)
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
            harness.step()
    harness.settle()

    assert not harness.scheduler.sequences
    assert harness.scheduler.blocks.used == harness.scheduler.media.pinned_size == 0
    for sequence, prompt in wanted.items():
        assert sequence in harness.done
        assert sequence.cached_tokens < prompt
        inputs = inputs_of(sequence, sequence.tokens)
        assert all(inputs[at] == next_token(inputs[:at]) for at in range(prompt, len(inputs)))


def test_priority_orders_admission_prefill_and_preemption():
    harness = Harness(blocks=9, budget=(8, 16, 16))
    background = harness.add(request([1] * 60, answer=60, priority=1))
    while background.generated < 3:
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
    assert (waiting.computed, harness.done) == (5, [text])
    harness.deliver()
    harness.step()
    assert waiting.computed == 25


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
    harness, computed = Harness(), 0
    for ending in range(4):
        harness.add(request([1] * 320, [ending], answer=1))
    while chunks := harness.step():
        computed += sum(len(chunk.tokens) for chunk in chunks)
    assert computed == 320 + 4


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
