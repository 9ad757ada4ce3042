"""The scheduler against a model of integers, whose tokens change if any KV is wrong."""

import random
import zlib

import pytest

from support.drafts import UnreliableDrafter
from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    PENDING_TOKEN,
    AttentionWindow,
    DraftCosts,
    MediaItem,
    SampledToken,
    SamplingParams,
    Unit,
    WindowPool,
    blocks_for,
)
from triptych.services.lm.cache.block_pool import BlockPool
from triptych.services.lm.cache.encoder_cache import EncoderCache
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.cache.recurrent_state import RecurrentStatePool
from triptych.services.lm.cache.window import WindowCache
from triptych.services.lm.events import (
    EmbeddingsExpected,
    EmbeddingsNeeded,
    NewToken,
    PagesComputed,
    PagesReserved,
    Preempted,
    PrefillRefused,
    SequenceLost,
)
from triptych.services.lm.scheduler import Scheduler, SchedulerConfig
from triptych.services.lm.sequence import Sequence
from triptych.services.lm.speculation import speculator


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


def request(*parts, answer=5, cross=False, bidirectional=False, **options):
    """A part is a list of tokens, or 20 tokens that read a unit for each of so many bytes."""
    tokens, items = [], []
    for part in parts:
        if isinstance(part, bytes):
            span = (0, 1 << 30) if cross else (len(tokens), len(tokens) + 20)
            items.append(
                MediaItem(
                    tuple(Unit(bytes([byte]), *span, 20, bidirectional) for byte in part),
                    (len(tokens),),
                )
            )
        tokens += [0] * 20 if isinstance(part, bytes) else part
    options["cross_blocks"] = cross * sum(len(item.units) for item in items)
    return Sequence(tokens, tuple(items), SamplingParams(), len(tokens) + answer, **options)


class Harness:
    def __init__(
        self, blocks=100, media=1000, budget=(8, 64, 16), slots=0, costs=None, window=None
    ):
        states = RecurrentStatePool(slots) if slots else None
        self.cache = CacheManager(
            BlockPool(blocks), EncoderCache(media), states, window and WindowCache(window)
        )
        self.window, self.window_slots = window and window.window, {}
        self.scheduler = Scheduler(
            SchedulerConfig(*budget), self.cache, costs and speculator.Speculator(costs)
        )
        self.steps_ahead = self.accepted = self.rejected = 0
        self.slots, self.asked, self.pending, self.done = {}, [], [], []
        self.kept_tables = {}
        self.leased = {}  # For each producer, the pages that decode may be reading.
        self.states = {}  # Recurrent state, as the list of inputs that it has taken in.

    def copy_states(self):
        for source, target in self.cache.states.take_copies():
            self.states[target] = [] if source is None else self.states.get(source)

    def add(self, sequence):
        self.scheduler.add(sequence)
        return sequence

    def slot(self, table, position):
        return table[position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def step(self, failing=None, ahead=0):
        """Like the engine on a GPU, it runs up to `ahead` more steps, each before the commit of the
        step before it."""
        first = step = self.scheduler.schedule()
        self.take_events()
        output = self.execute(step, {}, failing)
        while True:
            pending = ahead and not any(isinstance(x, Exception) for x in output.values())
            pending = pending and not any(chunk.drafts for chunk in step)
            following = self.scheduler.schedule_ahead(step) if pending else []
            next_output = self.execute(following, output)
            self.commit(step, output)
            if not following:
                return first
            step, output, ahead = following, next_output, ahead - 1
            self.steps_ahead += 1

    def execute(self, step, on_device, failing=None):
        """`on_device` has the tokens of a step that is not yet committed."""
        embeddings, output = self.cache.encoder_cache.embeddings, {}
        for chunk in step:
            sequence = self.scheduler.sequences[chunk.sequence_id]
            inputs = inputs_of(sequence, sequence.tokens)
            if chunk.tokens == [PENDING_TOKEN]:
                inputs.append(on_device[sequence.id].id)
            inputs += chunk.tokens[len(chunk.tokens) - chunk.drafts :]
            assert chunk.end < sequence.max_length
            for index in chunk.cross_attention_inputs:
                mm_hash = sequence.units[index].mm_hash
                assert mm_hash in embeddings
                self.slots[chunk.cross_table[index], 0] = mm_hash
            if not chunk.tokens:
                continue
            self.check_unchanged_blocks(chunk)
            if sequence.cross_blocks:
                written = [self.slots[block, 0] for block in chunk.cross_table]
                assert written == [unit.mm_hash for unit in sequence.units]
            if sequence.state_slot is not None:
                assert self.states[chunk.state_slot] == inputs[: chunk.start]
                self.states[chunk.state_slot] = inputs[: chunk.end]
            for at in range(chunk.start, chunk.end):
                if isinstance(inputs[at], tuple) and not sequence.cross_blocks:
                    assert embeddings.keys() >= set(inputs[at])
                assert self.cache.blocks.ref_count(self.slot(chunk.block_table, at)[0]) == 1
                self.slots[self.slot(chunk.block_table, at)] = inputs[at]
            kv = [self.slots[self.slot(chunk.block_table, at)] for at in range(chunk.end)]
            assert kv == inputs[: chunk.end]
            assert not any(u.bidirectional and u.start < chunk.end < u.end for u in sequence.units)
            if self.window:
                self.attend_within_window(chunk, inputs)
            if chunk.sampling_params:
                output[sequence.id] = SampledToken(next_token(kv))
            if chunk.drafts:
                drawn = output[sequence.id] = []
                for at in range(chunk.end - chunk.drafts, chunk.end + 1):
                    drawn.append(SampledToken(next_token(kv[:at])))
                    if kv[at : at + 1] != [drawn[-1].id]:
                        break
                self.accepted += len(drawn) - 1
                self.rejected += chunk.drafts + 1 - len(drawn)
            if sequence is failing:
                output[sequence.id] = RuntimeError()
        return output

    def check_unchanged_blocks(self, chunk):
        """A runner that keeps the tables, and reads only what may have changed, has them right."""
        known, end = chunk.unchanged_blocks, blocks_for(chunk.end)
        kept = self.kept_tables.setdefault(chunk.sequence_id, ([], []))
        for own, table in zip(kept, (chunk.block_table, chunk.window_table), strict=True):
            own[known:] = table[known:end]
            assert own[:end] == table[:end]
        if chunk.tokens == [PENDING_TOKEN]:
            assert end - known == (chunk.start % BLOCK_TOKENS == 0), "only a new block is read"

    def attend_within_window(self, chunk, inputs):
        pool, table = self.cache.window.blocks, chunk.window_table
        for at in range(self.window.first_visible(chunk.start), chunk.end):
            if at >= chunk.start:
                assert pool.ref_count(self.slot(table, at)[0]) == 1
                self.window_slots[self.slot(table, at)] = inputs[at]
            assert pool.ref_count(self.slot(table, at)[0])
            assert self.window_slots[self.slot(table, at)] == inputs[at]

    def handed_off(self, tokens):
        """For each page of a hand-off, in order: the memory that it is in, and its positions."""
        for start in range(0, tokens, BLOCK_TOKENS):
            yield self.slots, (positions := range(start, min(tokens, start + BLOCK_TOKENS)))
            if self.window and start + BLOCK_TOKENS > self.window.first_visible(tokens):
                yield self.window_slots, positions

    def commit(self, step, output):
        self.scheduler.commit(step, output)
        self.take_events()

    def take_events(self):
        scheduler = self.scheduler
        self.copy_states()
        for sequence, event in scheduler.outbox:
            complete = isinstance(event, PagesComputed) and event.complete
            if isinstance(event, EmbeddingsNeeded):
                self.asked += [unit.mm_hash for unit in event.units]
                self.pending += [(sequence, unit) for unit in event.units]
            elif isinstance(event, PagesReserved) or complete:
                self.pending.append((sequence, event))
            if isinstance(event, PagesComputed):
                earlier = self.leased.get(sequence, [])
                assert event.pages[: len(earlier)] == earlier
                self.leased[sequence] = event.pages
            elif isinstance(event, Preempted):
                self.leased.pop(sequence, None)
            ended = isinstance(event, NewToken) and event.last
            if complete or ended or isinstance(event, SequenceLost | PrefillRefused):
                self.done.append(sequence)
        for sequence, pages in self.leased.items():
            if sequence.id in scheduler.sequences:
                inputs = inputs_of(sequence, sequence.tokens[: sequence.prompt_length])
                for page, (slots, positions) in zip(
                    pages, self.handed_off(len(inputs)), strict=False
                ):
                    assert all(slots[page, at % BLOCK_TOKENS] == inputs[at] for at in positions)
        scheduler.outbox.clear()
        self.cache.audit(scheduler.sequences.values())
        assert self.cache.encoder_cache.size <= max(20, self.cache.encoder_cache.capacity) + 20

    def deliver(self, index=0):
        sequence, what = self.pending.pop(index)
        if isinstance(what, Unit):
            self.cache.encoder_cache.put(what.mm_hash, "embedding")
        elif isinstance(what, PagesComputed):
            self.scheduler.remove(sequence)
        elif sequence.id in self.scheduler.sequences:
            inputs, pages = inputs_of(sequence, sequence.tokens), [page for _, page in what.targets]
            moved = list(zip(pages, self.handed_off(len(inputs)), strict=False))[what.start :]
            for page, (slots, positions) in moved:
                slots |= {(page, at % BLOCK_TOKENS): inputs[at] for at in positions}
            for block, unit in zip(sequence.cross_table, sequence.units, strict=False):
                assert (0, block) in what.targets
                self.slots[block, 0] = unit.mm_hash
            if sequence.state_slot is not None:
                self.states[pages[-1]] = inputs
            self.scheduler.finish_kv_transfer(sequence, next_token(inputs))

    def settle(self, ahead=0):
        """Like the engine, it takes a step with no chunks to mean that it must wait for news."""
        for _ in range(5000):
            if not self.step(ahead=ahead):
                if not self.pending:
                    return
                self.deliver()
        pytest.fail("livelock")


def right_tokens(sequence):
    inputs = inputs_of(sequence, sequence.tokens)
    while True:
        inputs.append(next_token(inputs))
        yield inputs[-1]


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
    assert bool(harness.steps_ahead) == (role != "prefill") or seed % 3 or drafts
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
