"""Page pools that are spread over tensor-parallel ranks, and look to a hand-off like one rank's.

So two replicas need not have the same degree. Each rank has some heads of every KV block, and all
of the recurrent state. The pages pass through the leader, on the group's channel for transfers.
"""

import threading
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from triptych.runners.execution.page_pools import LocalPagePool, writable_page_shapes
from triptych.runners.execution.parallel.group import RankChannel

HEAD_AXIS = 2  # Of the cache from `allocate_kv`.


class ShardedPagePool:
    """The leader's view of one pool. `heads` has each rank's KV heads, or Nones if all have all."""

    tensor = None

    def __init__(
        self,
        index: int,
        local: LocalPagePool,
        heads: Sequence[range | None],
        channel: RankChannel,
        lock: threading.Lock,
    ) -> None:
        self._index = index
        self._local = local
        self._heads = heads
        self._channel = channel
        self._lock = lock
        shape = list(local.shape)
        if last := heads[-1]:
            shape[HEAD_AXIS] = last.stop
        self.shape = tuple(shape)
        self.dtype = local.dtype
        self.page_shapes = writable_page_shapes(self.shape)

    def read(self, first: int, count: int) -> Tensor:
        own = self._local.read(first, count)
        if not self._heads[0]:
            return own
        with self._lock:
            self._channel.send("read", self._index, first, count)
            parts = self._channel.all_gather(own)
        # Ranks that outnumber the KV heads share them, and each head is wanted once.
        return torch.cat(list(dict(zip(self._heads, parts, strict=True)).values()), HEAD_AXIS)

    def write(self, first: int, pages: Tensor) -> None:
        pages = pages.to(self.dtype)
        with self._lock:
            self._channel.send("write", self._index, first, tuple(pages.shape))
            _write_share(self._channel, self._local, self._heads[0], first, pages)


def serve_page_pools(
    channel: RankChannel, pools: Sequence[LocalPagePool], heads: Sequence[range | None]
) -> NoReturn:
    """A follower's part in the leader's reads and writes. Raises once the leader has gone."""
    while True:
        match channel.receive():
            case ["read", index, first, count]:
                channel.all_gather(pools[index].read(first, count))
            case ["write", index, first, shape]:
                pages = torch.empty(shape, dtype=pools[index].dtype)
                _write_share(channel, pools[index], heads[index], first, pages)


def _write_share(
    channel: RankChannel, pool: LocalPagePool, heads: range | None, first: int, pages: Tensor
) -> None:
    """Sends the leader's pages to every rank, and returns once each has stored its share."""
    channel.broadcast(pages)
    pool.write(first, pages.narrow(HEAD_AXIS, heads.start, len(heads)) if heads else pages)
    channel.barrier()
