"""The one owner of all that an LM replica keeps for its sequences between steps."""

from collections import deque
from collections.abc import Collection

from triptych.runners.interface.request import BLOCK_TOKENS, ScheduledSequence, Unit, blocks_for
from triptych.services.lm.cache.block_pool import BlockPool
from triptych.services.lm.cache.encoder_cache import WINDOW_UNITS, EncoderCache
from triptych.services.lm.cache.recurrent_state import NoRecurrentState
from triptych.services.lm.cache.window import WindowCache
from triptych.services.lm.sequence import Sequence

Page = tuple[int, int]  # A pool's place in Runner.page_pools, and an index into that pool.


class CacheManager:
    """Says what is cached, allocates and frees: KV blocks, recurrent state and embeddings.

    It alone writes a sequence's block tables, state slot and count of computed tokens.
    """

    def __init__(
        self,
        blocks: BlockPool,
        encoder_cache: EncoderCache,
        states: NoRecurrentState | None = None,
        window: WindowCache | None = None,
    ) -> None:
        """No model has both recurrent state and a window."""
        self.blocks, self.encoder_cache, self.window = blocks, encoder_cache, window
        self.states = states or NoRecurrentState()

    def fits(
        self, sequence: Sequence, running: Collection[Sequence], lenders: Collection[Sequence]
    ) -> tuple[bool, bool]:
        """Whether all of a sequence's tokens fit beside all those of the running sequences; and
        whether they would if the `lenders`, which are among those, gave up their blocks."""
        if self.states.full:
            return False, False
        # One spare block each, so that admission does not lead straight to preemption.
        free = self.blocks.available - sum(s.missing_blocks + 1 for s in running)
        lent = sum(s.missing_blocks + 1 + self.blocks.unshared(s.all_blocks) for s in lenders)
        hashes = sequence.reusable_hashes
        shared = self._resumable(sequence, hashes[: self.blocks.in_use(hashes)])
        short = sequence.missing_blocks - free
        fits, fits_on_loan = short <= shared, short <= max(shared, lent)
        if window := self.window:
            pool = window.blocks
            free = pool.available - sum(window.missing(s) + 1 for s in running)
            lent = sum(window.missing(s) + 1 + pool.unshared(s.window_blocks) for s in lenders)
            short = window.missing(sequence) - free
            return fits and short <= 0, fits_on_loan and short <= lent
        return fits, fits_on_loan

    def _resumable(self, sequence: Sequence, hashes: list[bytes]) -> int:
        """How many of a sequence's next blocks it can skip, if these are cached."""
        return (self.window or self.states).resumable(sequence, hashes)

    def missing_units(self, sequence: Sequence) -> list[Unit]:
        """The first units of a new sequence that neither the prefix nor the encoder cache holds."""
        hashes = sequence.reusable_hashes
        blocks = self._resumable(sequence, hashes[: len(self.blocks.find_prefix(hashes))])
        unread = [unit for unit in sequence.units if unit.end > blocks * BLOCK_TOKENS]
        return [u for u in unread[:WINDOW_UNITS] if u.mm_hash not in self.encoder_cache.embeddings]

    def admit(self, sequence: Sequence) -> None:
        """Gives a sequence that fits its cached prefix, its state slot and its cross-attention
        blocks. One whose KV comes from a prefill replica gets all of its blocks at once."""
        sequence.unpinned = deque(() if sequence.is_kv_consumer else sequence.units)
        self.reuse_prefix(sequence)
        self.states.allocate(sequence)
        sequence.cross_table = sorted(self.blocks.allocate() for _ in range(sequence.cross_blocks))
        if sequence.is_kv_consumer:
            if self.window:
                self.window.advance(sequence, sequence.num_computed_tokens)
            self.allocate(sequence, sequence.length)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Skips the sequence's next blocks, as far as the prefix cache has them."""
        if not (block_hash := sequence.next_block_hash) or self.blocks.find(block_hash) is None:
            return
        first = sequence.num_computed_tokens // BLOCK_TOKENS
        hashes = sequence.reusable_hashes[first:]
        found = self.blocks.find_prefix(hashes)
        if not (found := found[: self._resumable(sequence, hashes[: len(found)])]):
            return
        for block in found:
            self.blocks.touch(block)
        self.blocks.free(sequence.block_table[first:])
        sequence.block_table[first:] = found
        sequence.unchanged_blocks = min(sequence.unchanged_blocks, first)
        end = (first + len(found)) * BLOCK_TOKENS
        if self.window:
            self.window.skip_to(sequence, end)
        if not sequence.preempted:
            sequence.cached_tokens += end - sequence.num_computed_tokens
        self.advance(sequence, end)
        self.states.restore(sequence)

    def allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Extends a block table to hold this many tokens. False if too few blocks are left."""
        if tokens <= len(sequence.block_table) * BLOCK_TOKENS:
            return True
        if blocks_for(tokens) > self._room(sequence):
            return False
        # In ascending order, so that a hand-off finds long runs of blocks.
        count = blocks_for(tokens) - len(sequence.block_table)
        sequence.block_table += sorted(self.blocks.allocate() for _ in range(count))
        if self.window:
            self.window.allocate(sequence, blocks_for(tokens))
        return True

    def _room(self, sequence: Sequence) -> int:
        """The length in blocks that a sequence's tables could have."""
        room = len(sequence.block_table) + self.blocks.available
        return min(room, self.window.room(sequence)) if self.window else room

    def allocate_drafts(self, sequence: Sequence, count: int) -> int:
        """Makes room for up to so many drafts after a sequence's tokens, and returns how many."""
        room = self._room(sequence) * BLOCK_TOKENS
        count = self.states.prepare_drafts(sequence, min(count, room - len(sequence.tokens)))
        self.allocate(sequence, len(sequence.tokens) + count)
        return count

    def commit(self, sequence: Sequence, scheduled: ScheduledSequence, rejected: int = 0) -> None:
        """Records that a step has computed its share of a sequence, less its `rejected` drafts."""
        for _ in scheduled.cross_attention_inputs:
            self.encoder_cache.unpin(sequence.pinned.popleft())
        end = scheduled.start + len(scheduled.tokens) - rejected
        if scheduled.tokens:
            sequence.unchanged_blocks = blocks_for(end)
        if scheduled.drafts:
            self.blocks.free(sequence.block_table[blocks_for(end) :])
            del sequence.block_table[blocks_for(end) :]
            if self.window:
                self.window.truncate(sequence, blocks_for(end))
            if not self.states.settle_drafts(sequence, rejected):
                return
        self.advance(sequence, end)
        self.states.keep_snapshot(sequence)

    def commit_decode(self, sequence: Sequence, scheduled: ScheduledSequence) -> None:
        """A quicker `commit`, for a step that has computed one token of a sequence's answer."""
        end = scheduled.start + 1
        if not end % BLOCK_TOKENS or sequence.pinned or sequence.unpinned:
            return self.commit(sequence, scheduled)
        if self.window:
            self.window.advance(sequence, end)
        sequence.num_computed_tokens, sequence.unchanged_blocks = end, end // BLOCK_TOKENS + 1

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Records that this many tokens have KV. Their full blocks enter the prefix cache."""
        for index in range(sequence.num_computed_tokens // BLOCK_TOKENS, tokens // BLOCK_TOKENS):
            self.blocks.cache(sequence.block_table[index], sequence.block_hashes[index])
        if self.window:
            self.window.advance(sequence, tokens)
        sequence.num_computed_tokens = tokens
        while sequence.pinned and sequence.pinned[0].end <= tokens:
            self.encoder_cache.unpin(sequence.pinned.popleft())
        while sequence.unpinned and sequence.unpinned[0].end <= tokens:
            sequence.unpinned.popleft()

    def handoff_pages(self, sequence: Sequence, blocks: int | None = None) -> list[Page]:
        """What a hand-off moves of a prompt, in order; or only what its first `blocks` make up."""
        tokens = sequence.prompt_length - sequence.is_kv_consumer
        table = sequence.block_table[: blocks_for(tokens) if blocks is None else blocks]
        if window := self.window:
            first, full_pools = window.first_block(tokens), int(not window.config.has_all_layers)
            pages = list[Page]()
            for index, block in enumerate(table):
                pages += [(0, block)] * full_pools
                pages += [(full_pools, sequence.window_table[index])] * (index >= first)
            return pages
        if blocks is not None:
            return [(0, block) for block in table]
        state = [] if sequence.state_slot is None else [(1, sequence.state_slot)]
        return [(0, block) for block in table + sequence.cross_table] + state

    def free(self, sequence: Sequence) -> None:
        self.blocks.free(sequence.all_blocks)
        self.states.free(sequence)
        if self.window:
            self.window.truncate(sequence, 0)
        sequence.block_table, sequence.cross_table, sequence.num_computed_tokens = [], [], 0
        sequence.unchanged_blocks = 0
        while sequence.pinned:
            self.encoder_cache.unpin(sequence.pinned.pop())

    def audit(self, sequences: Collection[Sequence]) -> None:
        """Asserts that these sequences hold exactly what is recorded as in use."""
        self.blocks.audit(sequence.all_blocks for sequence in sequences)
        self.states.audit(sequences)
        if self.window:
            self.window.blocks.audit(sequence.window_blocks for sequence in sequences)
        pinned = {unit.mm_hash: unit.rows for s in sequences for unit in s.pinned}
        assert self.encoder_cache.pinned_size == sum(pinned.values())
