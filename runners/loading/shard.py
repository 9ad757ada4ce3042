"""One rank's share of a model, under tensor parallelism. Imports no torch."""

from dataclasses import dataclass

from triptych.runners.interface.errors import SetupError


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def of(self, count: int) -> range:
        """Its part of so many features. The parts need not be equal."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def heads(self, queries: int, kv: int) -> tuple[range, range]:
        """Its query heads and KV heads. With more ranks than KV heads, neighbours share one."""
        if queries % self.size or (kv % self.size and self.size % kv):
            raise SetupError(
                f"a tensor-parallel degree of {self.size} does not fit {queries} heads "
                f"and {kv} KV heads"
            )
        own = self.of(kv)
        return self.of(queries), range(own.start, max(own.stop, own.start + 1))


UNSHARDED = Shard()


def head_features(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)
