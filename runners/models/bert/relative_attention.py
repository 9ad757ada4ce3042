"""MPNet's attention, whose scores have a bias by distance. The kernels have none, so it is SDPA."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from triptych.runners.backends.interface import Program
from triptych.runners.layers.tower import EncoderBlock, RecordAttention
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.bert.config import MPNET_BUCKETS

# Each direction has half of the buckets. The first half of those hold one distance each, and the
# others grow geometrically up to FARTHEST.
ONE_WAY = MPNET_BUCKETS // 2
EXACT = MPNET_BUCKETS // 4
FARTHEST = 128


def _buckets(offsets: Tensor) -> Tensor:
    """An offset is a key's position less its query's."""
    distances = offsets.abs()
    growth = (distances.clamp(min=EXACT) / EXACT).log() / math.log(FARTHEST / EXACT)
    far = (EXACT + (growth * (ONE_WAY - EXACT)).long()).clamp(max=ONE_WAY - 1)
    return torch.where(distances < EXACT, distances, far) + ONE_WAY * (offsets > 0)


class RelativeAttention:
    """The bias that all of MPNet's layers share."""

    def __init__(self, weights: WeightLoader, heads: int, positions: int) -> None:
        table = weights.read("encoder.relative_attention_bias.weight", MPNET_BUCKETS, heads)
        by_offset = table[_buckets(torch.arange(-positions, positions + 1))].T.contiguous()
        self._by_offset = by_offset.to(weights.kernels.device, weights.kernels.dtype)
        self._zero = positions  # The column of the offset 0.

    def within(self, lengths: Sequence[int]) -> RecordAttention:
        """Returns attention for runs of rows of these lengths, each of which sees only itself."""
        longest = max(lengths)
        sizes = list(lengths)
        offsets = self._by_offset[:, self._zero - longest + 1 : self._zero + longest]
        bias = offsets.unfold(1, longest, 1).flip(1).contiguous()[None]  # [1, heads, query, key]

        def attend(qkv: Tensor, out: Tensor, dim: int) -> None:
            for rows, target in zip(torch.split(qkv, sizes), torch.split(out, sizes), strict=True):
                n = len(rows)
                q, k, v = rows.view(1, n, 3, -1, dim).permute(2, 0, 3, 1, 4)
                attended = scaled_dot_product_attention(q, k, v, bias[..., :n, :n])
                target.view(n, -1, dim).copy_(attended[0].transpose(0, 1))

        def record(program: Program, block: EncoderBlock, qkv: Tensor, out: Tensor) -> None:
            program.call(lambda _: attend(qkv, out, block.heads.dim))

        return record
