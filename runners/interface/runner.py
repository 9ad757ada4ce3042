"""What the LM service asks of a runner, whichever device it computes on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.request import (
    DraftCosts,
    MediaItem,
    ModelOutput,
    ScheduledSequence,
    Unit,
    WindowPool,
)
from triptych.runners.interface.sampling import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RunnerConfig:
    """Limits from the config. The runner chooses any that is None."""

    max_sequences: int
    prefill_tokens: int | None = None
    context_length: int | None = None
    kv_bytes: int | None = None
    # Returns the host memory that KV may take. It is called once the weights are loaded.
    host_bytes: Callable[[], int] = lambda: 1 << 30
    speculate: bool = False


class RequestStates(Protocol):
    """The state that a runner keeps for each request between steps; see ModelState."""

    def add_request(self, sequence_id: int, items: Sequence[MediaItem]) -> None: ...

    def remove_request(self, sequence_id: int) -> None: ...

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]: ...

    def cross_blocks(self, items: Sequence[MediaItem]) -> int: ...


class Runner(ABC):
    """Computes an LM's steps. One thread uses it, apart from the methods that say otherwise."""

    state: RequestStates
    threads: int
    niceness = 0  # What the thread that runs its steps adds to its own.
    max_sequences: int
    context_length: int
    num_blocks: int
    state_slots: int  # Slots for state of a fixed size a sequence, such as recurrent state; or 0.
    window_pool: WindowPool | None = None
    keeps_snapshots = True  # Whether copy_state can copy one slot to another.
    prefill_tokens: int  # The most prompt tokens in one step.
    prefill_tokens_beside_decodes: int  # The most prompt tokens in a step that also decodes.

    @abstractmethod
    def step(self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]) -> ModelOutput:
        """Writes the sequences' KV, and returns a result for each that has sampling_params."""

    @abstractmethod
    def progress(self) -> int:
        """Returns a count that grows while a step is at work. Safe to call from any thread."""

    @abstractmethod
    def unsupported_reason(self, tokens: int, items: Sequence[MediaItem], lora: bool) -> str | None:
        """Returns why the runner could never serve this request. Safe to call from any thread."""

    def unsupported_output(self, params: SamplingParams) -> str | None:
        """Returns why the runner cannot give the PromptOutputs that a request asks for."""
        return "this device gives neither a prompt's logprobs nor word timestamps"

    def measure_draft_costs(self) -> DraftCosts | None:
        """Times a few steps before any request comes. None means that it verifies no drafts."""
        return None

    def is_pending(self, output: ModelOutput) -> bool:
        """Whether a step's tokens are still on the device, where the next step can read them in
        place of PENDING_TOKEN. The engine then schedules that step without waiting."""
        return False

    def take_embedding(self, embedding: Tensor) -> Tensor:
        """Converts an encoder's embedding to the type and device that `step` takes."""
        return embedding.float()

    # A runner may lack the methods below if it has no adapters, snapshots or KV transfer.

    def lora_bytes(self, part: bytes) -> int:
        """The memory that `load_lora` would keep. Safe to call from any thread."""
        raise SetupError("this replica cannot apply an adapter")

    def load_lora(self, part: bytes) -> object:
        """Loads an adapter for ScheduledSequence.adapter. Safe to call from any thread."""
        raise NotImplementedError

    def copy_state(self, source: int | None, target: int) -> None:
        """Copies a state slot. With no source, the target gets an empty sequence's state."""
        raise NotImplementedError

    def page_pools(self) -> list[Any]:
        """Those that it has of these, each as the KV connector's PagePool: the blocks of full
        attention, those of windowed layers, and the slots of recurrent state."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Waits for all queued work on every rank, so that a transport may then use its pages."""
        raise NotImplementedError
