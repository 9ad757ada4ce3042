"""M-RoPE, in which a token has a time, a row and a column."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.runners.interface.request import MediaItem
from triptych.runners.interface.request_state import Requests

Positions = NDArray[np.int64]  # [3, tokens]


def slice_positions(known: Positions, start: int, end: int) -> Positions:
    """Returns the positions of tokens `start` to `end`, counting on past the `known` ones."""
    tokens = np.arange(start, end)
    last = known.shape[1] - 1
    positions: Positions = known[:, np.minimum(tokens, last)] + np.maximum(tokens - last, 0)
    return positions


def step_positions(batch: Requests) -> Positions:
    """Returns the positions of a step's rows. A request's `model_state` keeps its known ones."""
    decodes = []  # The leading rows that are each one token after all media, with axes alike.
    rest: list[Positions] = []
    for request in batch:
        if request.model_state is None:
            request.model_state = mrope_positions(request.items)
        known = request.model_state
        beyond = request.end - known.shape[1]
        if rest or request.end - request.start > 1 or beyond < 0:
            rest.append(slice_positions(known, request.start, request.end))
        else:
            decodes.append(known.item(-1) + beyond)
    return np.concatenate([np.array([decodes], np.int64).repeat(3, 0), *rest], axis=1)


def mrope_positions(items: Sequence[MediaItem]) -> Positions:
    """Returns positions up to the first token after the media, from which all axes count up."""
    parts = []
    token = 0
    position = 0
    for item in items:
        rows, columns, *times = item.layout
        for run in [item.units] if times else [(unit,) for unit in item.units]:
            text = run[0].start - token
            axes = np.meshgrid(times or [0], range(rows), range(columns), indexing="ij")
            parts.append(np.tile(position + np.arange(text), (3, 1)))
            parts.append(np.stack(axes).reshape(3, -1) + position + text)
            token = run[-1].end
            position = int(parts[-1].max()) + 1
    return np.concatenate([*parts, np.full((3, 1), position)], axis=1)
