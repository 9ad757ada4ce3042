"""What the LM service asks of a runner, whichever device it computes on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from triptych.runners.request import Chunk, Holding, Item, Sampled, Unit

if TYPE_CHECKING:
    from torch import Tensor

Results = Mapping[int, Sampled | Exception]  # By sequence id.


@dataclass(frozen=True)
class Wishes:
    """The operator's. None leaves the choice to the runner."""

    sequences: int
    prefill_tokens: int | None = None
    context_length: int | None = None
    kv_bytes: int | None = None
    host_bytes: Callable[[], int] = lambda: 1 << 30  # What KV may take there, after the weights.


class Requests(Protocol):
    """A runner's lasting knowledge of each request; see ModelState."""

    def add_request(self, sequence_id: int, items: Sequence[Item]) -> None: ...

    def remove_request(self, sequence_id: int) -> None: ...

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]: ...

    def cross_blocks(self, items: Sequence[Item]) -> int: ...


class Runner(ABC):
    """One thread uses it, apart from the methods that say otherwise."""

    state: Requests
    threads: int
    context_length: int
    blocks: int
    slots: int  # For state that is one piece a sequence; 0 if it has none.
    keeps_snapshots = True  # Whether slots can be copied.
    prefill_tokens: int  # The most in one step,
    prefill_tokens_beside_decodes: int  # and in one that also decodes.
    # A step returns before its results exist, and the next one may feed them in as UNKNOWN.
    runs_ahead = False

    @abstractmethod
    def step(self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor]) -> Results:
        """Writes the chunks' KV. Has a result for each chunk with a draw."""

    @abstractmethod
    def progress(self) -> int:
        """Grows while a step is at work. Safe to call from any thread."""

    @abstractmethod
    def objection(self, tokens: int, items: Sequence[Item], adapted: bool) -> str | None:
        """Why it could never serve such a request. Safe to call from any thread."""

    def take_embedding(self, embedding: Tensor) -> Tensor:
        """In the form that `step` wants."""
        return embedding

    # A runner that objects to adapters, keeps no snapshots or hands nothing over may lack these.

    def adapt(self, part: bytes) -> object:
        """For Chunk.adapter. Safe to call from any thread."""
        raise NotImplementedError

    def copy_slot(self, source: int | None, target: int) -> None:
        """With no source, the target becomes the state of an empty sequence."""
        raise NotImplementedError

    def state_frames(self, holding: Holding) -> int:
        """How many frames follow the KV, when a sequence moves to another replica."""
        raise NotImplementedError

    def read_frame(self, holding: Holding, start: int) -> Tensor:
        """A block of KV from this position on; past the tokens, one frame of state.

        Safe to call from another thread, since no step writes to a sequence that is handed over.
        """
        raise NotImplementedError

    def write_frame(self, holding: Holding, start: int, frame: Tensor) -> None:
        """The reverse. Raises ValueError or IndexError for a frame that does not fit."""
        raise NotImplementedError
