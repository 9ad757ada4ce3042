"""The record of how pools' sizes have changed, and why."""

import logging
import time
from collections import Counter, defaultdict, deque

from triptych.protos.v1.admin_pb2 import PoolChange
from triptych.services.cluster.sizing.observation import Need
from triptych.services.config.topology import PoolId

log = logging.getLogger(__name__)

KEPT_CHANGES = 20


class SizeChanges:
    def __init__(self) -> None:
        self.latest: deque[PoolChange] = deque(maxlen=KEPT_CHANGES)  # Newest first.
        self.counts: dict[PoolId, Counter[str]] = defaultdict(Counter)  # By cause.

    def add(self, pool: PoolId, before: int, after: int, need: Need) -> None:
        log.info("%s goes from %d to %d replicas: %s.", pool, before, after, need.reason)
        change = PoolChange(
            time=time.time(),
            pool=str(pool),
            before=before,
            after=after,
            cause=need.cause,
            reason=need.reason,
        )
        self.latest.appendleft(change)
        self.counts[pool][need.cause] += 1
