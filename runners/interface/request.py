"""What the LM service tells a runner about a request, and what comes back. No tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from triptych.runners.interface.sampling import SamplingParams

BLOCK_TOKENS = 16
MAX_DRAFTS = 64  # In one step, over all of its sequences.
NO_END = 2**31 - 1  # The end of a unit that is read through cross-attention.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class Unit:
    """The smallest piece of media that is encoded on its own. Positions start to end read it."""

    mm_hash: bytes
    start: int
    end: int
    rows: int  # The number of rows in the unit's embedding.
    # The unit's positions attend to its later ones too, so no step may end among them.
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
        # A product, since `max` takes no array and this package imports no NumPy.
        return (position + 1 - self.tokens) * (position >= self.tokens)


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
    prompt_outputs: "PromptOutputs | None" = None  # With a request's first token, if it asked.


@dataclass
class PromptOutputs:
    """What a request wants to know of its prompt. The runner fills it in, chunk by chunk."""

    params: SamplingParams
    logprobs: list[SampledToken] = field(default_factory=list)  # What each position predicts.
    token_rows: list[int] = field(default_factory=list)  # Where each token begins in the media.
    pooled: bytearray = field(default_factory=bytearray)  # Rows of float32, end to end.


# A sequence with drafts gets a list: those that were accepted, and then one more token.
Result = SampledToken | list[SampledToken] | Exception
ModelOutput = Mapping[int, Result]  # A step's results by sequence id.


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


@dataclass(frozen=True)
class DraftCosts:
    """What speculation adds to a step, as shares of the time of a step with one row."""

    row: float  # For each further row.
    step: float = 0.0  # Once, if there is any draft.
    mtp_head: float | None = None  # For asking the model's MTP head, if it has one.
    # Some back ends compute rows in tiles. The row that opens one costs as much as so many others.
    tile_rows: int = 1
    opening_rows: int = 1

    def of_row(self, index: int) -> float:
        """Returns the cost of adding a row to a step that has `index` rows."""
        return self.row * self.opening_rows if index % self.tile_rows == 0 else self.row
