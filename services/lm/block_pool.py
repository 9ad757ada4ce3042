"""Which KV blocks are in use, cached or free."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A published block outlives its users, until its room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # A stack, so that memory which was touched before is used again first.
        self._free = list(reversed(range(capacity)))
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unused, oldest first.
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def users(self, block: int) -> int:
        return self._users.get(block, 0)

    def unshared(self, table: Sequence[int]) -> int:
        """How many blocks would become available if this table were released."""
        return sum(self._users[block] == 1 for block in table)

    def in_use(self, keys: Sequence[bytes]) -> int:
        """How many of the leading keys' blocks could be shared without taking any room."""
        lacking = (i for i, key in enumerate(keys) if self._blocks.get(key) not in self._users)
        return next(lacking, len(keys))

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def find_leading(self, keys: Iterable[bytes]) -> list[int]:
        """The keys' blocks, up to the first that is lacking."""
        return [self._blocks[key] for key in itertools.takewhile(self._blocks.__contains__, keys)]

    def share(self, block: int) -> None:
        """Becomes a user of a block from `find`."""
        self._idle.pop(block, None)
        self._users[block] = self.users(block) + 1

    def allocate(self) -> int:
        """One must be available."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks[self._keys.pop(block)]
        self._users[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block, which must never be written again. The first with a key wins."""
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key

    def release(self, table: Sequence[int]) -> None:
        # Backwards, so that a prefix's tail is evicted before its head.
        for block in reversed(table):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def audit(self, tables: Iterable[Sequence[int]]) -> None:
        """Checks the books against the block tables that exist."""
        assert self._users == Counter(block for table in tables for block in table)
        assert sorted([*self._free, *self._idle, *self._users]) == list(range(self.capacity))
        assert self._blocks == {key: block for block, key in self._keys.items()}
        assert self._idle.keys() == self._keys.keys() - self._users.keys()
