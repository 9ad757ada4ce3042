"""A request's lasting state on an LM replica."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from triptych.runners.interface import request
from triptych.runners.interface.request import BLOCK_TOKENS, ScheduledSequence, Unit
from triptych.runners.interface.sampling import SamplingParams
from triptych.services.lm_protocol.block_hashes import BlockHasher

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    """A request on an LM replica. Only the engine's thread touches it, from its submission until
    its removal."""

    tokens: list[int]
    items: tuple[request.MediaItem, ...]
    sampling_params: SamplingParams
    max_length: int
    stop_tokens: frozenset[int] = frozenset()
    is_kv_producer: bool = False  # It stops after one token, and keeps its blocks for decode.
    is_kv_consumer: bool = False  # Its KV and its first token come from a prefill replica.
    # On a decode replica, for a sequence that is no consumer: the most tokens to prefill for it.
    max_local_prefill: int | None = None
    priority: int = 0  # Lower goes first.
    salt: bytes = b""
    grammar_matcher: request.GrammarMatcher | None = None
    adapter: object = None
    cross_blocks: int = 0  # If any, all its units become KV in so many blocks before it computes.
    prediction: list[int] = field(default_factory=list)  # The client's guess at the answer.
    id: int = field(default_factory=lambda: next(_ids))  # Lower is older.

    num_computed_tokens: int = 0  # Positions that have KV.
    block_table: list[int] = field(default_factory=list)
    cross_table: list[int] = field(default_factory=list)
    # The blocks of windowed layers. Those before the index `window_start` have been freed.
    window_table: list[int] = field(default_factory=list)
    window_start: int = 0
    unchanged_blocks: int = 0  # So many entries of both tables are as its last step had them.
    state_slot: int | None = None
    rollback_slot: int | None = None  # Holds its recurrent state while a step verifies drafts.
    mtp_draft: int | None = None  # The MTP head's guess at its next token.
    cached_tokens: int = 0
    prefill_seconds: float = 0.0  # The time of the steps that have computed its prompt.
    preempted: bool = False
    # The units still to be read: first those pinned in the encoder cache, then the rest.
    pinned: deque[Unit] = field(default_factory=deque)
    unpinned: deque[Unit] = field(default_factory=deque)

    _hasher: BlockHasher = field(init=False)
    units: list[Unit] = field(init=False)
    waiting_for_remote_kv: bool = field(init=False)
    prompt_length: int = field(init=False)
    prompt_outputs: request.PromptOutputs | None = field(init=False)

    def __post_init__(self) -> None:
        self._hasher = BlockHasher(self.items, self.salt)
        self.units = [unit for item in self.items for unit in item.units]
        self.waiting_for_remote_kv = self.is_kv_consumer
        self.prompt_length = self.length
        params = self.sampling_params
        wanted = (
            params.prompt_logprobs is not None or params.aligned_rows
        ) and not self.is_kv_consumer
        # Until its first token. Every row of the prompt must then be computed, and none reused.
        self.prompt_outputs = request.PromptOutputs(params) if wanted else None

    @property
    def length(self) -> int:
        """Its tokens, and the first token if that is still to come from a prefill replica."""
        return len(self.tokens) + self.waiting_for_remote_kv

    @property
    def block_hashes(self) -> list[bytes]:
        return self._hasher.of(self.tokens)

    @property
    def reusable_hashes(self) -> list[bytes]:
        """Hashes of the blocks that may come from a cache. The last token is always computed."""
        return [] if self.prompt_outputs else self.block_hashes[: (self.length - 1) // BLOCK_TOKENS]

    @property
    def next_block_hash(self) -> bytes | None:
        """The hash of the block in progress, if a cached block could stand in for it."""
        index = self.num_computed_tokens // BLOCK_TOKENS
        if (index + 1) * BLOCK_TOKENS >= self.length or self.prompt_outputs:
            return None
        return self.block_hashes[index]

    @property
    def num_generated_tokens(self) -> int:
        return max(0, len(self.tokens) - self.prompt_length)

    @property
    def all_blocks(self) -> list[int]:
        return self.block_table + self.cross_table

    @property
    def window_blocks(self) -> list[int]:
        return self.window_table[self.window_start :]

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether only its last token is left to compute, and nothing holds that up."""
        waits = self.waiting_for_remote_kv or self.pinned or self.unpinned
        return not waits and len(self.tokens) == self.num_computed_tokens + 1

    @property
    def missing_blocks(self) -> int:
        held = len(self.block_table) + len(self.cross_table)
        return request.blocks_for(self.length) + self.cross_blocks - held

    def unit_split_at(self, end: int) -> Unit | None:
        """The bidirectional unit that a step would split by ending here, if there is one."""
        return next((u for u in self.pinned if u.bidirectional and u.start < end < u.end), None)

    def to_scheduled(self, count: int, cross_inputs: range = range(0)) -> ScheduledSequence:
        """The sequence's share of a step, if that computes its next `count` tokens."""
        start = self.num_computed_tokens
        return ScheduledSequence(
            self.id,
            start,
            self.tokens[start : start + count],
            self.block_table,
            self.sampling_params if start + count == len(self.tokens) else None,
            self.tokens,
            self.grammar_matcher,
            self.adapter,
            self.state_slot or 0,
            self.cross_table,
            cross_inputs,
            self.prompt_outputs,
            window_table=self.window_table,
            unchanged_blocks=self.unchanged_blocks,
        )

    @property
    def finished(self) -> bool:
        """Whether the token just sampled ends the sequence."""
        return len(self.tokens) >= self.max_length or self.tokens[-1] in self.stop_tokens
