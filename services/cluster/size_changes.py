"""The record of how pools' sizes have changed, and why."""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from triptych.protos.v1.admin_pb2 import PoolChange

log = logging.getLogger(__name__)

KEPT_CHANGES = 20


class SizeChanges:
    def __init__(self) -> None:
        self.latest: deque[PoolChange] = deque(maxlen=KEPT_CHANGES)  # Newest first.
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)  # By pool, and then by cause.
        self._sizes: dict[str, int] = {}

    def note(
        self,
        sizes: Mapping[str, int],
        existing: Mapping[str, int],
        reasons: Mapping[str, tuple[str, str]],
    ) -> None:
        """A pool's first size is a change only if it has `existing` replicas."""
        for name, size in sizes.items():
            before, self._sizes[name] = self._sizes.get(name, existing[name] or size), size
            if size != before:
                cause, reason = reasons[name]
                log.info("%s goes from %d to %d replicas: %s.", name, before, size, reason)
                change = PoolChange(time=time.time(), pool=name, before=before, after=size)
                change.cause, change.reason = cause, reason
                self.latest.appendleft(change)
                self.counts[name][cause] += 1
