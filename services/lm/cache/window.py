"""The KV blocks of windowed layers. A sequence holds only those that its next token can see.

A block that has left the window stays in the prefix cache until it is evicted. A cached prefix is
of use only if the blocks of its last window are still there.
"""

from triptych.runners.interface.request import BLOCK_TOKENS, WindowPool, blocks_for
from triptych.services.lm.cache.block_pool import BlockPool
from triptych.services.lm.sequence import Sequence


class WindowCache:
    """Owns each sequence's `window_table` and `window_start`."""

    def __init__(self, config: WindowPool) -> None:
        self.config, self.blocks = config, BlockPool(config.blocks)

    def first_block(self, position: int) -> int:
        """The index of the first block that the token at this position sees."""
        return int(self.config.window.first_visible(position)) // BLOCK_TOKENS

    def _first_needed(self, sequence: Sequence, computed: int) -> int:
        """A sequence whose KV comes from prefill computes nothing before its prompt's end."""
        return self.first_block(
            len(sequence.tokens) if sequence.waiting_for_remote_kv else computed
        )

    def missing(self, sequence: Sequence) -> int:
        """How many more blocks a sequence will hold at once, before its present tokens are done."""
        prefills = sequence.remaining > 1 and not sequence.is_kv_consumer
        tokens = self.config.window.tokens + prefills * self.config.step_tokens
        most = min(blocks_for(sequence.length), blocks_for(tokens) + 1)
        return max(0, most - len(sequence.window_blocks))

    def resumable(self, sequence: Sequence, hashes: list[bytes]) -> int:
        """How many of a sequence's next blocks, which have these hashes, it can skip."""
        first, most, last_miss = sequence.num_computed_tokens // BLOCK_TOKENS, 0, -1
        for index, block_hash in enumerate(hashes, first):
            if self.blocks.find(block_hash) is None:
                last_miss = index
            if last_miss < self._first_needed(sequence, (index + 1) * BLOCK_TOKENS):
                most = index + 1 - first
        return most

    def skip_to(self, sequence: Sequence, end: int) -> None:
        """Gives a sequence the cached blocks that it needs to go on from `end` tokens."""
        first, needed = (
            sequence.num_computed_tokens // BLOCK_TOKENS,
            self._first_needed(sequence, end),
        )
        hashes = sequence.block_hashes[max(first, needed) : end // BLOCK_TOKENS]
        for block in (found := self.blocks.find_prefix(hashes)):
            self.blocks.touch(block)
        self.truncate(sequence, first)
        self._free_before(sequence, needed)
        sequence.window_table += found

    def room(self, sequence: Sequence) -> int:
        """The length in blocks that a sequence's table could have."""
        return len(sequence.window_table) + self.blocks.available

    def allocate(self, sequence: Sequence, blocks: int) -> None:
        """Extends a sequence's table to a length within its `room`."""
        count = blocks - len(sequence.window_table)
        sequence.window_table += sorted(self.blocks.allocate() for _ in range(count))

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Caches the blocks that have become full, and frees those that have left the window."""
        first = max(sequence.window_start, sequence.num_computed_tokens // BLOCK_TOKENS)
        for index in range(first, tokens // BLOCK_TOKENS):
            self.blocks.cache(sequence.window_table[index], sequence.block_hashes[index])
        self._free_before(sequence, self._first_needed(sequence, tokens))

    def _free_before(self, sequence: Sequence, index: int) -> None:
        if index > sequence.window_start:
            table = sequence.window_table
            self.blocks.free(table[sequence.window_start : index])
            table += [0] * (index - len(table))
            sequence.window_start = index

    def truncate(self, sequence: Sequence, blocks: int) -> None:
        self.blocks.free(sequence.window_table[max(blocks, sequence.window_start) :])
        del sequence.window_table[blocks:]
        sequence.window_start = min(blocks, sequence.window_start)
