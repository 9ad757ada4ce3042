"""Samples with the Neuron SDK's sampler where that is exact, and on the host otherwise."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triptych.runners.backends.neuron.compile_options import GLOBAL_TOP_K
from triptych.runners.execution.sampling import DRAW_OPTIONS, GREEDY_BELOW, sample_next
from triptych.runners.execution.sampling_row import SamplingRow
from triptych.runners.interface.request import SampledToken

# The SDK's sampler takes no seed, and its top_p drops the token that crosses the limit, which
# every other sampler keeps.
OPTIONS = frozenset({"temperature", "top_k"})
# The SDK gives a logit of -3000 to tokens past top_k, so a higher temperature would let them in.
MAX_TEMPERATURE = 100


class SdkSettings(NamedTuple):
    """One row of the SDK's `sampling_params`. The defaults are greedy."""

    top_k: float = 1.0
    top_p: float = 1.0
    temperature: float = 1.0


GREEDY = SdkSettings()


class NeuronSampler:
    """Samples the rows of one call of the model. `rows` are keyed by their index in its batch."""

    def __init__(self, rows: Mapping[int, SamplingRow], vocab_size: int) -> None:
        self._rows = rows
        self._vocab_size = vocab_size
        self._settings = {index: _sdk_settings(row) for index, row in rows.items()}

    def sdk_params(self, batch_size: int) -> Tensor:
        """Returns the call's `sampling_params` argument."""
        settings = [self._settings.get(index) or GREEDY for index in range(batch_size)]
        return torch.tensor(settings, dtype=torch.float32)

    def results(self, output: Any) -> dict[int, SampledToken | Exception]:
        """Returns each sequence's next token, given what the call returned."""
        has_tokens = not output.tokens.is_floating_point()  # Otherwise they are the logits again.
        results: dict[int, SampledToken | Exception] = {}
        for index, row in self._rows.items():
            if has_tokens and self._settings[index]:
                results[row.sequence_id] = SampledToken(int(output.tokens[index]))
            else:
                logits = output.logits[index].flatten()[: self._vocab_size]  # The SDK may pad them.
                results[row.sequence_id] = sample_next(row, logits.float().numpy())
        return results


def _sdk_settings(row: SamplingRow) -> SdkSettings | None:
    """Returns None if the host must sample this row."""
    params = row.sampling_params
    is_greedy = params.temperature < GREEDY_BELOW
    options = DRAW_OPTIONS if is_greedy else OPTIONS
    if row.grammar_matcher or not params.needs(row.end) <= options:
        return None
    if is_greedy:
        return GREEDY
    # To the SDK, a top_k of 0 means a token sampled uniformly.
    if params.temperature > MAX_TEMPERATURE or not 0 < params.top_k <= GLOBAL_TOP_K:
        return None
    return SdkSettings(top_k=params.top_k, temperature=params.temperature)
