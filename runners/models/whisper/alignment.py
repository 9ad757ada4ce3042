"""Finds when each token is spoken, from the cross-attention heads that follow the speech.

The method is Whisper's own: the heads' weights are standardised, smoothed and averaged, and dynamic
time warping then finds the heaviest path that never goes back.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MEDIAN_WIDTH = 7


def token_rows(scores: Tensor, first: int) -> list[int]:
    """Takes attention's scaled scores, [heads, tokens, rows], and gives each token's first row.

    The text begins at token `first`, and the tokens before it get 0. A token is spoken where the
    token before it attends.
    """
    weights = scores.float().cpu().softmax(-1)
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    weights = (weights - mean) / deviation.clamp(min=1e-30)
    if weights.shape[2] > (half := MEDIAN_WIDTH // 2):
        padded = torch.nn.functional.pad(weights, (half, half), mode="reflect")
        weights = torch.stack([head.unfold(1, MEDIAN_WIDTH, 1).median(2).values for head in padded])
    return [0] * first + first_columns(-weights.mean(0)[first - 1 : -1].double().numpy())


def first_columns(costs: NDArray[np.float64]) -> list[int]:
    """The column at which the cheapest path from corner to corner enters each row. The path may
    step right, down or diagonally."""
    totals = np.full((len(costs) + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    for row, cost in enumerate(costs):
        sums = cost.cumsum()
        entering = np.minimum(totals[row, :-1], totals[row, 1:])
        # Each cell is best reached by entering the row at some column, and going right from there.
        totals[row + 1, 1:] = sums + np.minimum.accumulate(entering - (sums - cost))
    columns = []
    column = costs.shape[1]
    for row in range(len(costs), 0, -1):
        while totals[row, column - 1] < min(totals[row - 1, column - 1 : column + 1]):
            column -= 1
        columns.append(column - 1)
        column -= int(totals[row - 1, column - 1] < totals[row - 1, column])
    return columns[::-1]
