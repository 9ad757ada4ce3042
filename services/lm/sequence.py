"""A request as the scheduler keeps it."""

import itertools
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from triptych.connectors.kv.interface import PageName
from triptych.runners.interface.kv_cache import CrossBlocks, KvKind
from triptych.runners.interface.request import BLOCK_TOKENS, GrammarMatcher, MediaItem, Unit
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.scheduler_output import NewRequest
from triptych.services.lm_protocol.block_hashes import BlockHasher
from triptych.services.runtime.fairness import Share

_ids = itertools.count()


@dataclass(frozen=True, slots=True)
class Request:
    """What a gateway has asked for, apart from the prompt's tokens. None of it changes."""

    sampling_params: SamplingParams
    max_length: int
    items: tuple[MediaItem, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    is_kv_producer: bool = False  # It stops after one token, and keeps its blocks for decode.
    is_kv_consumer: bool = False  # Its KV and its first token come from a prefill replica.
    # On a decode replica, for a request that is no consumer: the most tokens to prefill for it.
    max_local_prefill: int | None = None
    share: Share = field(default_factory=Share)
    salt: bytes = b""
    uses_prefix_cache: bool = True
    grammar: str = ""  # For llguidance.
    grammar_matcher: GrammarMatcher | None = None  # That grammar, once it is compiled.
    adapter: object = None
    prediction: tuple[int, ...] = ()  # The client's guess at the answer.
    # The text of the prompt's PDF pages, as media/page_text.py packs it.
    page_texts: tuple[bytes, ...] = field(default=(), repr=False)

    @property
    def units(self) -> list[Unit]:
        return [unit for item in self.items for unit in item.units]


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks or slots of one kind. Those before the index `first_held` are freed."""

    blocks: list[int] = field(default_factory=list)
    first_held: int = 0
    incoming: list[int] = field(default_factory=list)  # Held for a Restore, outside the table.

    @property
    def held(self) -> list[int]:
        return self.blocks[self.first_held :]


@dataclass(slots=True)
class CacheHandle:
    """All that a sequence holds in the caches. Only `lm.cache` looks inside it."""

    tables: dict[KvKind, BlockTable] = field(default_factory=lambda: defaultdict(BlockTable))
    units: deque[Unit] = field(default_factory=deque)  # Those still to be read, in order.
    num_pinned: int = 0  # So many of the first have space in the encoder cache.
    has_cached_cross_kv: bool = False  # It then reads no unit.

    @property
    def pinned(self) -> list[Unit]:
        return list(itertools.islice(self.units, self.num_pinned))


@dataclass(slots=True)
class Restore:
    """A prefix on its way into the pool from other tiers. Its sequence waits for it."""

    targets: dict[PageName, int] = field(default_factory=dict)  # The pages to fill.
    blocks: int = 0  # The length of the prefix,
    resident_blocks: int = 0  # and how much of it the pool alone could give.
    cross_hashes: list[bytes] = field(default_factory=list)  # If those are among the targets.
    leader: "Sequence | None" = None  # If there are no targets: whose Restore has all the pages.
    is_abandoned: bool = False


@dataclass(slots=True)
class Choices:
    """Counts the sequences of one request on this replica, which all refer to it."""

    present: int = 0
    count: int = 0  # The most that have been present at once.


class Sequence:
    """Only the engine's thread changes a sequence, from its submission until its removal."""

    def __init__(self, tokens: list[int], request: Request) -> None:
        self.id = next(_ids)  # Lower is older.
        self.request = request
        self.background = request.share.background
        # A tenant's background work has a standing of its own, under a name that no tenant has.
        self.tenant = request.share.tenant + (" (background)" if self.background else "")
        self.priority = request.share.priority
        self.choices = Choices()
        self.tokens = tokens
        # The first token counts as a consumer's prompt, since the prefill replica samples it.
        self.prompt_length = len(tokens) + 1 if request.is_kv_consumer else len(tokens)
        self.num_computed_tokens = 0  # Positions that have KV.
        self.cache = CacheHandle()
        self.restore: Restore | None = None
        self.preempted = False
        self.mtp_draft: int | None = None  # The MTP head's guess at the next token.
        self.cached_tokens = 0
        self.restored_tokens = Counter[str]()  # Those of the cached tokens that each tier gave.
        self.prefill_seconds = 0.0  # The time of the steps that have computed the prompt.
        self.work_seconds = 0.0  # Its part of the time of all its steps.
        self.added_at = 0.0  # By the engine's clock.
        self.queue_seconds: float | None = None  # From then until it was first admitted.
        self._hasher = BlockHasher(request.items, request.salt)

    @property
    def sampling_params(self) -> SamplingParams:
        return self.request.sampling_params

    @property
    def length(self) -> int:
        """The number of tokens, with a first token that is still to come from prefill."""
        return max(len(self.tokens), self.prompt_length)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_generated_tokens(self) -> int:
        return self.length - self.prompt_length

    @property
    def waiting_for_remote_kv(self) -> bool:
        return len(self.tokens) < self.prompt_length

    @property
    def is_receiving(self) -> bool:
        """Whether another thread may be writing to its blocks, so that it cannot be preempted."""
        return self.waiting_for_remote_kv or bool(self.restore and self.restore.targets)

    @property
    def is_decoding(self) -> bool:
        """Whether only the last token is left to compute, and nothing holds that up."""
        is_last = self.prompt_length <= len(self.tokens) == self.num_computed_tokens + 1
        return is_last and not self.cache.units

    @property
    def wants_prompt_outputs(self) -> bool:
        """True until the first token, if at all."""
        if len(self.tokens) > self.prompt_length or self.request.is_kv_consumer:
            return False
        params = self.request.sampling_params
        return params.prompt_logprobs is not None or bool(params.aligned_rows or params.pooling)

    @property
    def block_hashes(self) -> list[bytes]:
        return self._hasher.of(self.tokens)

    def cross_hashes(self, config: CrossBlocks | None) -> list[bytes]:
        """Those of its cross-attention blocks. They are cached only along with a prefix, which the
        short prompts of transcriptions lack."""
        if not config or not self.request.items or not self.reusable_blocks:
            return []
        return self._hasher.of_media(config.blocks_for(self.request.items))

    @property
    def reusable_blocks(self) -> int:
        """How many leading blocks may come from a cache. The last token is always computed."""
        reads_every_row = self.wants_prompt_outputs and self.sampling_params.pooling != "last"
        if reads_every_row or not self.request.uses_prefix_cache:
            return 0
        return (self.length - 1) // BLOCK_TOKENS

    @property
    def next_block_hash(self) -> bytes | None:
        """The hash of the block in progress, if a cached block could stand in for it."""
        index = self.num_computed_tokens // BLOCK_TOKENS
        return self.block_hashes[index] if index < self.reusable_blocks else None

    def to_new_request(self) -> NewRequest:
        return NewRequest(
            tokens=tuple(self.tokens),
            sampling_params=self.request.sampling_params,
            items=self.request.items,
            grammar_matcher=self.request.grammar_matcher,
            adapter=self.request.adapter,
            wants_prompt_outputs=self.wants_prompt_outputs,
        )
