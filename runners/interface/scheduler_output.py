"""The scheduler's message to the runner: what has changed since its last one, and what to compute.

The runner keeps each request's state from message to message, so it must get every one, in order.
The scheduler never changes a message that it has handed over.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.request import GrammarMatcher, MediaItem
from triptych.runners.interface.sampling import SamplingParams


@dataclass(frozen=True)
class NewRequest:
    """A request that has been admitted. A preempted one finishes, and is later new again."""

    tokens: tuple[int, ...]
    sampling_params: SamplingParams
    items: tuple[MediaItem, ...] = ()
    grammar_matcher: GrammarMatcher | None = None
    adapter: object = None  # A LoRA adapter from Runner.load_lora.
    wants_prompt_outputs: bool = False


class TableEdit(NamedTuple):
    """Replaces the entries of one of a request's tables, from index `first` to the table's end."""

    sequence_id: int
    kind: KvKind
    first: int
    blocks: Sequence[int]


class StateCopy(NamedTuple):
    """Copies a slot of recurrent state. With no source, the target gets the empty state."""

    source: int | None
    target: int


@dataclass(slots=True)
class SchedulerOutput:
    """All keys are sequence ids, except those of `embeddings`."""

    # The changes, which Runner.update applies in this order.
    new_tokens: list[tuple[int, int]] = field(default_factory=list)  # Sequence ids and token ids.
    finished_ids: list[int] = field(default_factory=list)
    new_requests: dict[int, NewRequest] = field(default_factory=dict)
    table_edits: list[TableEdit] = field(default_factory=list)
    state_copies: list[StateCopy] = field(default_factory=list)

    # The positions that the step computes. A request is sampled if they reach its last token.
    positions: dict[int, range] = field(default_factory=dict)
    # Guesses at the tokens that follow a request's last. Its positions include them.
    drafts: dict[int, list[int]] = field(default_factory=dict)
    mtp_ids: list[int] = field(default_factory=list)  # These get a SampledToken.next_draft.
    # The index of the item to turn into cross-attention KV. Such a request has no positions.
    cross_inputs: dict[int, int] = field(default_factory=dict)
    embeddings: dict[bytes, Any] = field(default_factory=dict)  # All that the step reads.
    # Async scheduling: the step has the last one's requests in their order, and reads the tokens
    # that the last one is still sampling.
    is_ahead: bool = False
