"""Returns the head's output for a prompt's own positions, for requests that embed or rerank."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from triptych.runners.interface.request import SampledToken
from triptych.runners.interface.request_state import Requests, RequestState


def pool_rows(
    spans: Sequence[tuple[RequestState, slice]],
    logits_of: Callable[[Sequence[int]], Tensor],
    max_rows: int,
) -> None:
    """Adds a step's rows to the PromptOutputs of the requests that pool. A span has a request's
    rows of the step, and `logits_of` returns the head's output for up to `max_rows` rows."""
    wanted: dict[RequestState, range] = {}
    for request, span in spans:
        if request.sampling_params.pooling == "all":
            wanted[request] = range(span.start, span.stop)
        elif request.sampling_params.pooling and request.samples:
            wanted[request] = range(span.stop - 1, span.stop)
    if not wanted:
        return
    # The requests share the head's runs, since an LM head's time is that of reading its weights.
    rows = [row for own in wanted.values() for row in own]
    starts = range(0, len(rows), max_rows)
    outputs = torch.cat([logits_of(rows[at : at + max_rows]).clone() for at in starts])
    by_request = torch.split(outputs, [len(own) for own in wanted.values()])
    for request, own in zip(wanted, by_request, strict=True):
        _append(request, own)


def _append(request: RequestState, outputs: Tensor) -> None:
    assert request.prompt_outputs
    params = request.sampling_params
    if params.pooled_token_ids:
        outputs = outputs[:, list(params.pooled_token_ids)]
    rows = outputs.float().cpu().numpy()
    earlier_rows = request.start if params.pooling == "all" else 0
    # A step that fails is repeated, so these rows may be there already.
    request.prompt_outputs.pooled[earlier_rows * rows[0].nbytes :] = rows.tobytes()


def pooled_results(batch: Requests) -> dict[int, SampledToken]:
    """Returns a stand-in token for each request that has pooled its whole prompt, which ends it."""
    return {
        request.sequence_id: SampledToken(0, prompt_outputs=request.prompt_outputs)
        for request in batch
        if request.prompt_outputs and request.sampling_params.pooling and request.samples
    }
