"""Runs the scheduler with a model of integers, whose tokens change if any KV is wrong."""

import zlib

import pytest

from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    PENDING_TOKEN,
    MediaItem,
    SampledToken,
    Unit,
    blocks_for,
)
from triptych.runners.interface.sampling import SamplingParams
from triptych.services.lm.cache.block_pool import BlockPool
from triptych.services.lm.cache.encoder_cache import EncoderCache
from triptych.services.lm.cache.manager import CacheManager
from triptych.services.lm.cache.recurrent_state import RecurrentStatePool
from triptych.services.lm.cache.window import WindowCache
from triptych.services.lm.events import (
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
