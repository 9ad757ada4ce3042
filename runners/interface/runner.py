"""What the LM service asks of a runner, whichever device it computes on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from triptych.runners.interface.request import (
    KvBlocks,
    MediaItem,
    SampledToken,
    ScheduledSequence,
    Unit,
)

if TYPE_CHECKING:
    from torch import Tensor

ModelOutput = Mapping[int, SampledToken | Exception]  # By sequence id.


@dataclass(frozen=True)
class RunnerConfig:
    """The operator's. None leaves the choice to the runner."""

    max_sequences: int
    prefill_tokens: int | None = None
    context_length: int | None = None
    kv_bytes: int | None = None
    host_bytes: Callable[[], int] = lambda: 1 << 30  # What KV may take there, after the weights.


class RequestStates(Protocol):
    """A runner's lasting knowledge of each request; see ModelState."""

    def add_request(self, sequence_id: int, items: Sequence[MediaItem]) -> None: ...

    def remove_request(self, sequence_id: int) -> None: ...

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]: ...

    def cross_blocks(self, items: Sequence[MediaItem]) -> int: ...


class Runner(ABC):
    """One thread uses it, apart from the methods that say otherwise."""

    state: RequestStates
    threads: int
    max_sequences: int
    context_length: int
    num_blocks: int
    state_slots: int  # For state that is one piece a sequence; 0 if it has none.
    keeps_snapshots = True  # Whether slots can be copied.
    prefill_tokens: int  # The most in one step,
    prefill_tokens_beside_decodes: int  # and in one that also decodes.

    @abstractmethod
    def step(self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]) -> ModelOutput:
        """Writes the chunks' KV. Has a result for each chunk with a draw."""

    @abstractmethod
    def progress(self) -> int:
        """Grows while a step is at work. Safe to call from any thread."""

    @abstractmethod
    def unsupported_reason(
        self, tokens: int, items: Sequence[MediaItem], lora_spans: bool
    ) -> str | None:
        """Why it could never serve such a request. Safe to call from any thread."""

    def is_pending(self, output: ModelOutput) -> bool:
        """Whether a step's tokens are still on the device, where the next step can read them in
        place of PENDING_TOKEN. The engine then schedules that step without waiting."""
        return False

    def take_embedding(self, embedding: Tensor) -> Tensor:
        """In the form that `step` wants."""
        return embedding

    # A runner that objects to adapters, keeps no snapshots or hands nothing over may lack these.

    def load_lora(self, part: bytes) -> object:
        """For Chunk.adapter. Safe to call from any thread."""
        raise NotImplementedError

    def copy_state(self, source: int | None, target: int) -> None:
        """With no source, the target becomes the state of an empty sequence."""
        raise NotImplementedError

    def state_frames(self, blocks: KvBlocks) -> int:
        """How many frames follow the KV, when a sequence moves to another replica."""
        raise NotImplementedError

    def read_frame(self, blocks: KvBlocks, start: int) -> Tensor:
        """A block of KV from this position on; past the tokens, one frame of state.

        Safe to call from another thread, since no step writes to a sequence that is handed over.
        """
        raise NotImplementedError

    def write_frame(self, blocks: KvBlocks, start: int, frame: Tensor) -> None:
        """The reverse. Raises ValueError or IndexError for a frame that does not fit."""
        raise NotImplementedError
