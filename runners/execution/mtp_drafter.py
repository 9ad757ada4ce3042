"""Runs a model's MTP head beside its steps, and adds the head's drafts to their results."""

from collections.abc import Sequence

from triptych.runners.interface.request import ModelOutput, SampledToken, ScheduledSequence
from triptych.runners.layers.decoder import Decoder
from triptych.runners.layers.model_state import ModelState


class MtpDrafter:
    """The head sees every row of every step, since its KV must cover the whole sequence."""

    def __init__(self, decoder: Decoder, state: ModelState) -> None:
        self._decoder, self._state, self._next = decoder, state, decoder.workspace.inputs["next"]
        self._spans: Sequence[tuple[ScheduledSequence, slice]] = ()

    def before_step(self, spans: Sequence[tuple[ScheduledSequence, slice]]) -> None:
        """Keeps each row's next input, which may be media, before the step overwrites it."""
        self._spans, rows = spans, spans[-1][1].stop
        self._next[: rows - 1] = self._decoder.workspace.hidden[1:rows]

    def after_step(self, output: ModelOutput) -> None:
        spans, self._spans = self._spans, ()
        if not spans:
            return
        following: dict[int, int] = {}  # For each sequence's last valid row: the token after it.
        asking: dict[int, SampledToken] = {}
        for seq, span in spans:
            result, row = output.get(seq.sequence_id), span.stop - 1
            if isinstance(result, list):
                row -= seq.drafts + 1 - len(result)
                result = result[-1]
            if not isinstance(result, SampledToken):
                following[row] = seq.history[seq.end] if seq.end < len(seq.history) else 0
                continue
            following[row] = result.id
            if seq.wants_draft:
                asking[row] = result
        integers = self._state.kernels.integers
        embeddings = self._state.embed(integers(list(following.values())))
        self._next.index_copy_(0, integers(list(following)), embeddings.to(self._next))
        logits = self._decoder.draft(spans[-1][1].stop, list(asking))
        for token, draft in zip(asking.values(), logits.argmax(1).tolist(), strict=True):
            token.next_draft = draft
