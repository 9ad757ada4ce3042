"""What the LM service tells a runner about a request, and what comes back. No tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from triptych.runners.interface.sampling import SamplingParams

BLOCK_TOKENS = 16
PENDING_TOKEN = -1  # Stands for a token that the last step is still sampling.
MAX_DRAFTS = 64  # In one step, over all of its sequences.
NO_END = 2**31 - 1  # The end of a unit that is read through cross-attention.
NO_INPUTS = range(0)  # For a step that writes no cross-attention KV.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class Unit:
    """The smallest piece of media that is encoded on its own. Positions start to end read it."""

    mm_hash: bytes
    start: int
    end: int
    rows: int  # The number of rows in the unit's embedding.
    # Its positions attend to its later ones too, so no step may end among them.
    bidirectional: bool = False


@dataclass(frozen=True)
class AttentionWindow:
    """How far back a token attends, in the layers that do not see the whole sequence."""

    tokens: int
    chunked: bool = False  # The window does not slide, but starts at each multiple of `tokens`.

    def first_visible(self, position: Any) -> Any:
        """The first position that a token sees. It takes an integer, or an array of them."""
        if self.chunked:
            return position - position % self.tokens
        return (position + 1 - self.tokens) * (position >= self.tokens)


@dataclass(frozen=True)
class WindowPool:
    """The KV blocks of a model's windowed layers, which are a pool of their own."""

    window: AttentionWindow
    blocks: int
    step_tokens: int  # The most tokens that one step computes of a prompt.
    has_all_layers: bool = False  # The other blocks are then empty, and only count tokens.


@dataclass(frozen=True)
class MediaItem:
    """One media file in a prompt. Only the model's own code reads the layout."""

    units: tuple[Unit, ...]
    layout: tuple[int, ...] = ()


@dataclass(slots=True)  # Not frozen, which would triple the cost of making one for each token.
class SampledToken:
    """A sequence's next token, with logprobs if the request asked for them."""

    id: int
    logprob: float = 0.0
    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()
    rank: int = 0  # For a prompt's token: its place among all tokens, from 1.
    next_draft: int | None = None  # The MTP head's guess at the token after this one.


@dataclass
class PromptOutputs:
    """What a request wants to know of its prompt. The runner fills it in, chunk by chunk."""

    params: SamplingParams
    logprobs: list[SampledToken] = field(default_factory=list)  # What each position predicts.
    token_rows: list[int] = field(default_factory=list)  # Where each token begins in the media.


# A step's results by sequence id. A sequence with drafts gets a list: those that were accepted,
# and then one more token.
ModelOutput = Mapping[int, SampledToken | list[SampledToken] | Exception]


class GrammarMatcher(Protocol):
    """Holds one sequence's output to a grammar."""

    def token_bitmask(self, history: Sequence[int]) -> bytes:
        """Returns a bit for each token that may come next, lowest first. Raises GrammarError."""

    def forced_tokens(self, history: Sequence[int]) -> list[int]:
        """Returns the next tokens, as far as the grammar leaves no choice."""

    def token_bitmasks(
        self, cursors: Sequence["GrammarCursor"]
    ) -> tuple[Any, dict[int, Exception]]:
        """Works out the masks of several of this model's matchers at once. Returns a NumPy array
        with a row of int32 words for each, and the GrammarError of each row that failed."""


class GrammarCursor(NamedTuple):
    """A place in a grammar: after a sequence's history, and then tokens that it still lacks."""

    matcher: GrammarMatcher
    history: Sequence[int]
    following: Sequence[int]


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's share of a step. With sampling_params, its next token is sampled too."""

    sequence_id: int
    start: int
    tokens: Sequence[int]
    block_table: Sequence[int]
    sampling_params: SamplingParams | None
    history: Sequence[int] = ()  # All of the sequence's tokens, for penalties and grammars.
    grammar_matcher: GrammarMatcher | None = None
    adapter: Any = None  # A LoRA adapter from Runner.load_lora.
    state_slot: int = 0  # The slot of the sequence's recurrent state, if the model has any.
    cross_table: Sequence[int] = ()  # The blocks that hold its media for cross-attention.
    # The units that this step writes to those blocks, counted over all the sequence's items.
    cross_attention_inputs: range = NO_INPUTS
    prompt_outputs: PromptOutputs | None = None
    drafts: int = 0  # So many of the last tokens are guesses, which `history` lacks.
    wants_draft: bool = False  # Whether to fill in SampledToken.next_draft.
    # Like block_table, for windowed layers. Its entries before the window stand for nothing.
    window_table: Sequence[int] = ()
    # So many leading entries of both tables are as they were in the sequence's last step with
    # tokens. A runner that has kept those need not read them again.
    unchanged_blocks: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_ahead(self) -> bool:
        """Whether its step runs ahead. Such a step has the last one's sequences, in their order."""
        return len(self.tokens) == 1 and self.tokens[0] == PENDING_TOKEN

    def next_decode(self) -> "ScheduledSequence":
        """The sequence's share of the next step, which reads the token that this one samples."""
        end = self.start + len(self.tokens)
        # Positional, since keywords and `dataclasses.replace` cost several times as much.
        return ScheduledSequence(
            self.sequence_id, end, [PENDING_TOKEN], self.block_table, self.sampling_params,
            self.history, self.grammar_matcher, self.adapter, self.state_slot, self.cross_table,
            NO_INPUTS, None, 0, False, self.window_table, -(-end // BLOCK_TOKENS),
        )  # fmt: skip


@dataclass(frozen=True)
class DraftCosts:
    """What speculation adds to a step, as shares of the time of a step with one row."""

    row: float  # For each further row.
    step: float = 0.0  # Once, if there is any draft.
    mtp_head: float | None = None  # For asking the model's MTP head, if it has one.
