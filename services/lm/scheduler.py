"""Decides what each step computes. It handles only integers and digests."""

import bisect
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter

from triptych.runners.errors import GrammarError
from triptych.runners.request import BLOCK_TOKENS, UNKNOWN, Chunk, Sampled, blocks_for
from triptych.services.lm.block_pool import BlockPool
from triptych.services.lm.encoder_cache import EncoderCache
from triptych.services.lm.sequence import (
    Event,
    Failed,
    Held,
    Lost,
    Needs,
    Reserved,
    Sequence,
    Token,
)
from triptych.services.lm.slots import Slots

RANK = attrgetter("priority", "id")

# How many units ahead a sequence asks for: enough to keep a large encoder pool busy.
WINDOW_UNITS = 32


@dataclass(frozen=True)
class Budget:
    sequences: int
    prefill_tokens: int
    # Decoding streams pause for the whole step, so prefill takes smaller bites beside them.
    prefill_tokens_beside_decodes: int


class Scheduler:
    """Sequences rank by priority and then by age. The last is preempted when blocks run out.

    One that waits for media takes no part in steps, and is the first of its priority to go.
    """

    def __init__(
        self, blocks: BlockPool, media: EncoderCache, budget: Budget, slots: Slots | None = None
    ) -> None:
        self.blocks, self.media, self._budget = blocks, media, budget
        self.slots = slots or Slots()
        self.sequences: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []  # Both by rank.
        self.running: list[Sequence] = []
        self.events: list[tuple[Sequence, Event]] = []  # For the owner to take.
        self.preemptions = 0
        # As of the last plan. Tokens that wait for an encoder are not queued here.
        self.decoding = self.queued_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        bisect.insort(self.waiting, sequence, key=RANK)

    def remove(self, sequence: Sequence, event: Event | None = None) -> None:
        """The one way out, for finish, cancellation and failure. May be called again."""
        if self.sequences.pop(sequence.id, None) is None:
            return
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self._release(sequence)
        if event:
            self.events.append((sequence, event))

    def imported(self, sequence: Sequence) -> None:
        if sequence.awaits_kv:
            sequence.awaits_kv = False
            self._advance(sequence, len(sequence.tokens) - 1)

    def schedule(self) -> list[Chunk]:
        """With no chunks, nothing can happen until the owner brings news."""
        while True:
            for sequence in self.running:
                self._reuse_prefix(sequence)
            self._pin_media()
            preemptions = self.preemptions
            self._admit()
            chunks = self._allocate(self._plan()) + self._absorptions()
            if chunks or preemptions == self.preemptions:
                return chunks

    def following(self, chunks: list[Chunk]) -> list[Chunk]:
        """The step after this uncommitted one, if that is sure to decode the same sequences."""
        own = [self.sequences.get(chunk.sequence_id) for chunk in chunks]
        if not all(own) or any(map(self._runnable, set(self.running).difference(own))):
            return []
        following = []
        for sequence, chunk in zip(filter(None, own), chunks, strict=True):
            ends = sequence.hands_off or chunk.end + 1 >= sequence.max_length
            needs_host = sequence.guide or self.slots.is_snapshot_due(sequence, chunk.end)
            if not chunk.draw or ends or needs_host or not self._grow(sequence, chunk.end + 1):
                return []
            following.append(replace(chunk, start=chunk.end, tokens=[UNKNOWN]))
        return following

    def commit(self, chunks: list[Chunk], results: Mapping[int, Sampled | Exception]) -> None:
        for chunk in chunks:
            sequence, result = self.sequences.get(chunk.sequence_id), results.get(chunk.sequence_id)
            if sequence is None:  # It ended in the step before, after this one had begun.
                continue
            if isinstance(result, Exception):
                self.remove(sequence, Failed(str(result), isinstance(result, GrammarError)))
                continue
            for _ in chunk.absorbs:
                self.media.unpin(sequence.pinned.popleft())
            self._advance(sequence, chunk.end)
            self.slots.keep_snapshot(sequence)
            if result is None:
                continue
            sequence.tokens.append(result.id)
            sequence.generated += 1
            token = Token(result, first=sequence.generated == 1, last=sequence.finished)
            self.events.append((sequence, token))
            if sequence.finished:
                self.remove(sequence)
            elif sequence.hands_off:
                self.running.remove(sequence)
                self.events.append((sequence, Held()))

    def audit(self) -> None:
        sequences = self.sequences.values()
        self.blocks.audit(sequence.block_table + sequence.cross_table for sequence in sequences)
        self.slots.audit(sequences)
        pinned = {unit.mm_hash: unit.rows for s in sequences for unit in s.pinned}
        assert self.media.pinned_size == sum(pinned.values())

    def _admit(self) -> None:
        """Admits a sequence if all of its tokens fit beside all those of the running ones.

        Text may also count on the room of those that wait for media. Sequences with media may
        not, or they would take turns at evicting each other.
        """
        turned_away: Sequence | None = None  # The first with media that had to wait.
        for sequence in list(self.waiting):
            if turned_away and sequence.priority > turned_away.priority:
                return
            fits, fits_on_loan = self._fits(sequence)
            while not fits and self.running and self.running[-1].priority > sequence.priority:
                self._preempt(self.running[-1])
                fits, fits_on_loan = self._fits(sequence)
            if not fits_on_loan:
                return
            if sequence.items and (turned_away or not fits):
                turned_away = turned_away or sequence
            else:
                self.waiting.remove(sequence)
                self._start(sequence)

    def _fits(self, sequence: Sequence) -> tuple[bool, bool]:
        """Without the room of the sequences that wait for media, and with it."""
        stalled = [s for s in self.running if self._lacks_media(s)]
        if len(self.running) - len(stalled) >= self._budget.sequences or self.slots.full:
            return False, False
        # One spare block each, so that admission does not lead straight to preemption.
        room = self.blocks.available - sum(s.missing_blocks + 1 for s in self.running)
        lenders = (s for s in stalled if s.priority >= sequence.priority)
        lent = sum(
            s.missing_blocks + 1 + self.blocks.unshared(s.block_table + s.cross_table)
            for s in lenders
        )
        keys = sequence.keys[: (len(sequence.tokens) - 1) // BLOCK_TOKENS]
        shared = self.slots.resumable(sequence, keys[: self.blocks.in_use(keys)])
        short = sequence.missing_blocks - room
        return short <= shared, short <= max(shared, lent)

    def _start(self, sequence: Sequence) -> None:
        bisect.insort(self.running, sequence, key=RANK)
        sequence.unpinned = deque(sequence.units)
        self._reuse_prefix(sequence)
        self.slots.take(sequence)
        sequence.cross_table = [self.blocks.allocate() for _ in range(sequence.cross_blocks)]
        if sequence.imports:
            sequence.unpinned.clear()
            self._grow(sequence, len(sequence.tokens))
            sequence.awaits_kv = True
            self.events.append((sequence, Reserved(sequence.computed)))
        elif sequence.unpinned:
            self._pin_media()

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Tried before every step, so that requests which arrive together share their work."""
        if not (key := self._next_key(sequence)) or self.blocks.find(key) is None:
            return
        first = sequence.computed // BLOCK_TOKENS
        keys = sequence.keys[first : (len(sequence.tokens) - 1) // BLOCK_TOKENS]
        found = self.blocks.find_leading(keys)
        if not (found := found[: self.slots.resumable(sequence, keys[: len(found)])]):
            return
        for block in found:
            self.blocks.share(block)
        self.blocks.release(sequence.block_table[first:])
        sequence.block_table[first:] = found
        end = (first + len(found)) * BLOCK_TOKENS
        if not sequence.preempted:
            sequence.cached_tokens += end - sequence.computed
        self._advance(sequence, end)
        self.slots.restore(sequence)

    @staticmethod
    def _next_key(sequence: Sequence) -> bytes | None:
        """Of the block in progress, if a cached one would do: the last token must be computed."""
        index = sequence.computed // BLOCK_TOKENS
        if sequence.awaits_kv or (index + 1) * BLOCK_TOKENS >= len(sequence.tokens):
            return None
        return sequence.keys[index]

    def _pin_media(self) -> None:
        full = False  # Once a sequence finds no room, younger ones must not take what comes free.
        for sequence in self.running:
            needed = []
            while sequence.unpinned:
                unit = sequence.unpinned[0]
                # Units that share a span are of use only together, so they get room together.
                joined = bool(sequence.pinned) and sequence.pinned[-1].start == unit.start
                joined = joined and not sequence.cross_blocks
                if len(sequence.pinned) >= WINDOW_UNITS and not joined:
                    break
                shut_out = full and not joined and unit.mm_hash not in self.media
                if shut_out or not self.media.pin(unit, force=joined):
                    full = True
                    break
                sequence.pinned.append(sequence.unpinned.popleft())
                if unit.mm_hash not in self.media.embeddings:
                    needed.append(unit)
            if needed:
                self.events.append((sequence, Needs(needed)))

    def _runnable(self, sequence: Sequence) -> int:
        """How many tokens it can compute before it meets a unit that is not here."""
        if sequence.awaits_kv or (sequence.cross_blocks and (sequence.pinned or sequence.unpinned)):
            return 0
        for unit in sequence.pinned:
            if unit.mm_hash not in self.media.embeddings:
                return max(0, unit.start - sequence.computed)
        if sequence.unpinned:
            return max(0, sequence.unpinned[0].start - sequence.computed)
        return sequence.remaining

    def _lacks_media(self, sequence: Sequence) -> bool:
        return not sequence.awaits_kv and self._runnable(sequence) < sequence.remaining

    def _plan(self) -> dict[Sequence, int]:
        """How many tokens each sequence gets in this step."""
        plan: dict[Sequence, int] = {}
        prefills: dict[Sequence, int] = {}
        in_progress: set[bytes] = set()
        for sequence in self.running:
            runnable, key = self._runnable(sequence), self._next_key(sequence)
            # A block that an older sequence is computing will be in the cache after this step.
            if not runnable or key in in_progress:
                continue
            if key:
                in_progress.add(key)
            runnable = self.slots.until_snapshot(sequence, runnable)
            (plan if sequence.remaining == 1 else prefills)[sequence] = runnable
            if len(plan) + len(prefills) == self._budget.sequences:
                break

        waiting = sum(sequence.remaining for sequence in self.waiting if not sequence.imports)
        self.decoding, self.queued_tokens = len(plan), sum(prefills.values()) + waiting
        budget, spent = self._budget.prefill_tokens, 0
        if plan:
            budget = min(budget, max(self._budget.prefill_tokens_beside_decodes, len(plan)))
        # Half goes to the shortest, so that a long prompt holds nobody up, and the rest to the
        # oldest, so that it is not starved.
        shortest_first = sorted(prefills, key=attrgetter("priority", "remaining"))
        for order, limit in ((shortest_first, budget // 2), (list(prefills), budget)):
            for sequence in order:
                if tokens := min(prefills[sequence] - plan.get(sequence, 0), limit - spent):
                    plan[sequence] = plan.get(sequence, 0) + tokens
                    spent += tokens
        return plan

    def _allocate(self, plan: dict[Sequence, int]) -> list[Chunk]:
        for sequence in sorted(plan, key=RANK):
            end = sequence.computed + plan.get(sequence, 0)
            while sequence in plan and not self._grow(sequence, end):
                victim = self._victim(sequence)
                plan.pop(victim, None)
                self._preempt(victim)
        return [sequence.next_chunk(count) for sequence, count in plan.items()]

    def _absorptions(self) -> list[Chunk]:
        """For cross-attention, one unit a step. A cached prefix never stands in for these."""
        for sequence in self.running:
            pinned = sequence.pinned
            if sequence.cross_blocks and pinned and pinned[0].mm_hash in self.media.embeddings:
                first = len(sequence.units) - len(pinned) - len(sequence.unpinned)
                return [sequence.next_chunk(0, absorbs=range(first, first + 1))]
        return []

    def _victim(self, needy: Sequence) -> Sequence:
        holders = [
            s for s in reversed(self.running) if s.block_table or s.cross_table or s is needy
        ]
        last = (s for s in holders if s.priority == holders[0].priority)
        return next(filter(self._lacks_media, last), holders[0])

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        count = blocks_for(tokens) - len(sequence.block_table)
        if count > self.blocks.available:
            return False
        sequence.block_table += [self.blocks.allocate() for _ in range(count)]
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        if sequence.imports:
            self.remove(sequence, Lost("preempted"))
            return
        self.running.remove(sequence)
        self._release(sequence)
        sequence.preempted = True
        bisect.insort(self.waiting, sequence, key=RANK)

    def _advance(self, sequence: Sequence, computed: int) -> None:
        for index in range(sequence.computed // BLOCK_TOKENS, computed // BLOCK_TOKENS):
            self.blocks.publish(sequence.block_table[index], sequence.keys[index])
        sequence.computed = computed
        while sequence.pinned and sequence.pinned[0].end <= computed:
            self.media.unpin(sequence.pinned.popleft())
        while sequence.unpinned and sequence.unpinned[0].end <= computed:
            sequence.unpinned.popleft()

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.block_table + sequence.cross_table)
        self.slots.release(sequence)
        sequence.cross_table = []
        sequence.block_table, sequence.computed, sequence.awaits_kv = [], 0, False
        while sequence.pinned:
            self.media.unpin(sequence.pinned.pop())
