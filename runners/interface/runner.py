"""What the LM service asks of a runner, whichever device it computes on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from triptych.runners.interface.errors import DeviceLostError, SetupError
from triptych.runners.interface.kv_cache import KvCacheConfig
from triptych.runners.interface.request import DraftCosts, MediaItem, ModelOutput, Unit
from triptych.runners.interface.request_state import Requests, RequestState
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.scheduler_output import SchedulerOutput, TableEdit

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)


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


class Runner:
    """Computes an LM's steps. One thread uses it, apart from the methods that say otherwise.

    The engine calls `update` with every SchedulerOutput, and then `execute` if that has positions.
    """

    threads: int
    niceness = 0  # What the thread that runs the steps adds to its own.
    max_sequences: int
    context_length: int
    kv_cache: KvCacheConfig
    prefill_tokens: int  # The most prompt tokens in one step.
    prefill_tokens_beside_decodes: int  # The most prompt tokens in a step that also decodes.

    def __init__(self) -> None:
        self.requests: dict[int, RequestState] = {}

    def update(self, scheduled: SchedulerOutput) -> None:
        """Applies the scheduler's changes to the requests and to the recurrent state."""
        requests = self.requests
        for sequence_id, token in scheduled.new_tokens:
            requests[sequence_id].history.append(token)
        for sequence_id in scheduled.finished_ids:
            requests.pop(sequence_id, None)  # A request may finish before it is admitted.
        for sequence_id, new in scheduled.new_requests.items():
            requests[sequence_id] = RequestState(sequence_id, new)
        for edit in scheduled.table_edits:
            self.edit_table(edit)
        for copy in scheduled.state_copies:
            self.copy_state(copy.source, copy.target)

    def edit_table(self, edit: TableEdit) -> None:
        self.requests[edit.sequence_id].tables[edit.kind][edit.first :] = edit.blocks

    def execute(self, scheduled: SchedulerOutput) -> ModelOutput:
        """Starts a step, and raises only DeviceLostError. Any other error is the result of the
        requests that it fails. A step ahead that can be tried again has no results instead."""
        batch = []
        for sequence_id, positions in scheduled.positions.items():
            request = self.requests[sequence_id]
            request.start = positions.start
            request.end = positions.stop
            batch.append(request)
        return self._step_or_isolate(batch, scheduled)

    def _step_or_isolate(self, batch: Requests, scheduled: SchedulerOutput) -> ModelOutput:
        """If a step fails, runs each of its requests alone, so that only the culprit fails."""
        try:
            return self.step(batch, scheduled)
        except DeviceLostError:
            raise
        except Exception as error:
            may_repeat = not self.kv_cache.recurrent  # Recurrent state may have moved on.
            if may_repeat and scheduled.is_ahead:
                return {}
            if not may_repeat or len(batch) == 1:
                log.exception("A step failed.")
                return {request.sequence_id: error.with_traceback(None) for request in batch}
        outputs = (self._step_or_isolate([request], scheduled) for request in batch)
        return {id_: result for output in outputs for id_, result in output.items()}

    def step(self, batch: Requests, scheduled: SchedulerOutput) -> ModelOutput:
        """Computes the share of `scheduled` that belongs to these requests, which may be only one
        of its own. Returns a result for each request that samples."""
        raise NotImplementedError

    def progress(self) -> int:
        """Returns a count that grows while a step is at work. Safe to call from any thread."""
        return 0

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        """Returns the shape of a unit's embedding. Safe to call from any thread."""
        raise NotImplementedError

    def unsupported_reason(self, tokens: int, items: Sequence[MediaItem], lora: bool) -> str | None:
        """Returns why the runner could never serve this request. Safe to call from any thread."""
        return None

    def unsupported_output(self, params: SamplingParams) -> str | None:
        """Returns why the runner cannot give the PromptOutputs that a request asks for."""
        return "this device gives neither a prompt's logprobs nor word timestamps nor rerank scores"

    def measure_draft_costs(self) -> DraftCosts | None:
        """Times a few steps before any request comes. None means that it verifies no drafts."""
        return None

    def is_pending(self, output: ModelOutput) -> bool:
        """Whether a step's tokens are still on the device, where a step ahead can read them. The
        engine then schedules that step without waiting."""
        return False

    def take_embedding(self, embedding: Tensor) -> Tensor:
        """Converts an encoder's embedding to the type and device that `step` takes."""
        return embedding.float()

    # A runner may lack the methods below if it has no adapters, snapshots or KV transfer.

    def lora_bytes(self, part: bytes) -> int:
        """The memory that `load_lora` would keep. Safe to call from any thread."""
        raise SetupError("this replica cannot apply an adapter")

    def load_lora(self, part: bytes) -> object:
        """Loads an adapter for NewRequest.adapter. Safe to call from any thread."""
        raise NotImplementedError

    def copy_state(self, source: int | None, target: int) -> None:
        """Copies a state slot. With no source, the target gets an empty sequence's state."""
        raise NotImplementedError

    def page_pools(self) -> list[Any]:
        """Returns a PagePool of the KV connector for each kind that has memory of its own, in the
        order of KvKind."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Waits for all queued work on every rank, so that a transport may then use its pages."""
        raise NotImplementedError
