"""One rank's share of a model, under tensor parallelism. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triptych.runners.interface.errors import SetupError


class MatrixSlice(NamedTuple):
    """A weight's whole shape as the config implies it, and the part of it that one rank loads."""

    shape: tuple[int, ...]  # [outputs, inputs]; a convolution has several axes of inputs.
    rows: Sequence[int]
    columns: range

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "MatrixSlice":
        return cls(shape, range(shape[0]), range(math.prod(shape[1:])))


@dataclass(frozen=True)
class Shard:
    """A tensor-parallel rank, and the number of ranks."""

    rank: int = 0
    size: int = 1

    def _split(self, count: int) -> range:
        """Returns this rank's part of `count` features. The ranks' parts need not be equal."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def column_parallel(self, outputs: int, inputs: int) -> MatrixSlice:
        """Returns this rank's slice of a linear module whose outputs are split."""
        return MatrixSlice((outputs, inputs), self._split(outputs), range(inputs))

    def row_parallel(self, outputs: int, inputs: int) -> MatrixSlice:
        """Returns this rank's slice of a linear module whose inputs are split."""
        return MatrixSlice((outputs, inputs), range(outputs), self._split(inputs))

    def heads(self, queries: int, kv: int) -> tuple[range, range]:
        """Returns this rank's query and KV heads. Ranks that outnumber the KV heads share them."""
        if queries % self.size or (kv % self.size and self.size % kv):
            raise SetupError(
                f"a tensor-parallel degree of {self.size} does not fit {queries} heads "
                f"and {kv} KV heads"
            )
        own = self._split(kv)
        return self._split(queries), range(own.start, max(own.stop, own.start + 1))


UNSHARDED = Shard()
