"""M-RoPE, in which a token has a time, a row and a column."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.runners.interface.request import MediaItem, ScheduledSequence

Positions = NDArray[np.int64]  # [3, tokens]


def slice_positions(known: Positions, start: int, end: int) -> Positions:
    """Returns the positions of tokens `start` to `end`, counting on past the `known` ones."""
    tokens, last = np.arange(start, end), known.shape[1] - 1
    positions: Positions = known[:, np.minimum(tokens, last)] + np.maximum(tokens - last, 0)
    return positions


def step_positions(known: Mapping[int, Positions], seqs: Sequence[ScheduledSequence]) -> Positions:
    """Returns the positions of a step's rows. `known` has `mrope_positions` by sequence id."""
    decodes = []  # The leading rows that are each one token after all media, with axes alike.
    for seq in seqs:
        own = known[seq.sequence_id]
        if len(seq.tokens) > 1 or (beyond := seq.start + 1 - own.shape[1]) < 0:
            break
        decodes.append(own.item(-1) + beyond)
    rest = [slice_positions(known[s.sequence_id], s.start, s.end) for s in seqs[len(decodes) :]]
    return np.concatenate([np.array([decodes], np.int64).repeat(3, 0), *rest], axis=1)


def mrope_positions(items: Sequence[MediaItem]) -> Positions:
    """Returns positions up to the first token after the media, from which all axes count up."""
    parts, token, position = [], 0, 0
    for item in items:
        rows, columns, *times = item.layout
        for run in [item.units] if times else [(unit,) for unit in item.units]:
            text = run[0].start - token
            axes = np.meshgrid(times or [0], range(rows), range(columns), indexing="ij")
            parts.append(np.tile(position + np.arange(text), (3, 1)))
            parts.append(np.stack(axes).reshape(3, -1) + position + text)
            token, position = run[-1].end, int(parts[-1].max()) + 1
    return np.concatenate([*parts, np.full((3, 1), position)], axis=1)
