"""Which KV blocks one replica holds, as far as a gateway knows. It does no I/O."""

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from triptych.protos.internal import lm_pb2
from triptych.services.lm_protocol.block_hashes import block_key

# A block's places on a replica are a set of these bits. Each lm_pb2.KvTier has one.
POOL = 1 << lm_pb2.KV_TIER_POOL
COMPUTED = POOL | 1 << lm_pb2.KV_TIER_HOST | 1 << lm_pb2.KV_TIER_FOLDER
PENDING = 1 << 7  # A call from this gateway is about to put the block in the pool.
RESIDENT = POOL | PENDING
ANYWHERE = COMPUTED | PENDING


@dataclass(frozen=True)
class Prefix:
    """A sequence's full blocks, as the router looks them up. With no keys, no replica has any."""

    blocks: int
    keys: Sequence[int] = ()
    # Item i is the most blocks that a replica can hold if it has only the first i keys.
    reach: Sequence[int] = (0,)
    one_in: int = 1

    @classmethod
    def of(cls, hashes: Sequence[bytes], one_in: int = 1) -> Self:
        """Keeps the keys that replicas report under `WatchCacheRequest.one_in`."""
        keys = list(map(block_key, hashes))
        if one_in == 1:
            return cls(len(keys), keys, range(len(keys) + 1))
        sampled = [index for index, key in enumerate(keys) if not key % one_in]
        reach = [0, *sampled[1:], len(keys)] if sampled else [0]
        return cls(len(keys), [keys[index] for index in sampled], reach, one_in)


class CacheIndex:
    """The blocks that a replica has reported, and those that this gateway expects it to have.

    An expected block is dropped once a report names it, or once a report is overdue. So for a
    replica that reports nothing, the expected blocks are a guess at its whole cache, from what was
    sent there.
    """

    def __init__(self) -> None:
        self.is_reported = False
        self.capacity = 0  # The blocks in the replica's pool, which bound the expected ones.
        self._reported: dict[int, int] = {}
        self._expected: OrderedDict[int, int] = OrderedDict()  # The least recent is first.
        # The keys that were expected in the POOL since the last `expire`, and in the period before.
        self._new_guesses: set[int] = set()
        self._old_guesses: set[int] = set()

    def __len__(self) -> int:
        return len(self._reported) + len(self._expected)

    def clear(self) -> None:
        self.is_reported = False
        self._reported = {}
        self._expected.clear()
        self._new_guesses.clear()
        self._old_guesses.clear()

    def take_report(self, report: lm_pb2.CacheReport) -> None:
        if report.reset:
            self.clear()
        self.is_reported = True
        reported = self._reported
        for tier in report.tiers:
            place = 1 << tier.tier
            for key in tier.gained:
                reported[key] = reported.get(key, 0) | place
            for key in tier.lost:
                if others := reported.pop(key, 0) & ~place:
                    reported[key] = others
            if place == POOL and self._expected:
                for key in (*tier.gained, *tier.lost):
                    self._expected.pop(key, None)

    def expect(self, prefix: Prefix, place: int) -> None:
        """Notes that a prefix is PENDING, or is in the POOL by now."""
        expected = self._expected
        for key in reversed(prefix.keys):  # A replica evicts a prefix's tail before its head.
            if not self._reported.get(key, 0) & POOL:
                earlier = expected.pop(key, 0) & POOL  # A block in the pool is pending no longer.
                expected[key] = earlier | place
        if place == POOL and self.is_reported:
            self._new_guesses.update(prefix.keys)
        for _ in range(len(expected) - self.capacity // prefix.one_in):
            expected.popitem(last=False)

    def cancel(self, prefix: Prefix) -> None:
        """Drops the blocks that were pending for a call that will not compute them."""
        self._forget(prefix.keys, PENDING)

    def expire(self) -> None:
        """Drops the blocks that have been expected in the POOL since before the last call.

        Calls must be further apart than a report takes. No report will then name those blocks: the
        replica never cached them, or gained and lost them between two reports, or had reported
        their loss before this gateway expected them.
        """
        self._forget(self._old_guesses - self._new_guesses, POOL)
        self._old_guesses = self._new_guesses
        self._new_guesses = set()

    def _forget(self, keys: Iterable[int], place: int) -> None:
        expected = self._expected
        for key in keys:
            if others := expected.get(key, 0) & ~place:
                expected[key] = others
            else:
                expected.pop(key, None)

    def has(self, key: int, places: int) -> bool:
        return bool((self._reported.get(key, 0) | self._expected.get(key, 0)) & places)

    def count_keys(self, prefix: Prefix, places: int) -> int:
        """How many of a prefix's leading keys are in any of these places."""
        keys = prefix.keys
        if not keys or not self.has(keys[0], places):
            return 0
        return bisect.bisect_left(keys, True, lo=1, key=lambda key: not self.has(key, places))

    def count_blocks(self, prefix: Prefix, places: int) -> int:
        """The same in blocks. It is an upper bound if the keys are sampled."""
        return prefix.reach[self.count_keys(prefix, places)]
