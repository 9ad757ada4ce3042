"""Runs a model's MTP head beside its steps, and adds the head's drafts to their results."""

from collections.abc import Sequence

from triptych.runners.interface.request import ModelOutput, SampledToken
from triptych.runners.interface.request_state import RequestState
from triptych.runners.interface.scheduler_output import SchedulerOutput
from triptych.runners.layers.decoder import Decoder
from triptych.runners.layers.model_state import ModelState


class MtpDrafter:
    """The head sees every row of every step, since its KV must cover the whole sequence."""

    def __init__(self, decoder: Decoder, state: ModelState) -> None:
        self._decoder = decoder
        self._state = state
        self._next = decoder.workspace.inputs["next"]
        self._spans: Sequence[tuple[RequestState, slice]] = ()

    def before_step(self, spans: Sequence[tuple[RequestState, slice]], rows: int) -> None:
        """Keeps each row's next input, which may be media, before the step overwrites it."""
        self._spans = spans
        self._next[: rows - 1] = self._decoder.workspace.hidden[1:rows]

    def after_step(self, scheduled: SchedulerOutput, output: ModelOutput) -> None:
        if not self._spans:
            return
        following: dict[int, int] = {}  # For each request's last valid row: the token after it.
        asking: dict[int, SampledToken] = {}
        for request, span in self._spans:
            result = output.get(request.sequence_id)
            row = span.stop - 1
            if isinstance(result, list):
                row -= len(scheduled.drafts[request.sequence_id]) + 1 - len(result)
                result = result[-1]
            if not isinstance(result, SampledToken):
                following[row] = 0 if request.samples else request.history[request.end]
                continue
            following[row] = result.id
            if request.sequence_id in scheduled.mtp_ids:
                asking[row] = result
        self._spans = ()
        integers = self._state.kernels.integers
        embeddings = self._state.embed(integers(list(following.values())))
        self._next.index_copy_(0, integers(list(following)), embeddings.to(self._next))
        logits = self._decoder.draft(span.stop, list(asking))
        for token, draft in zip(asking.values(), logits.argmax(1).tolist(), strict=True):
            token.next_draft = draft
