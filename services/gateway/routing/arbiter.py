"""Reaches the one replica whose ledger all gateways use for tenants' limits."""

import asyncio
import logging
import time
from collections.abc import Callable

import grpc

from triptych.connectors.channels import is_own_cancellation
from triptych.protos.internal.replica_pb2 import SyncQuotaReply, SyncQuotaRequest
from triptych.services.config.topology import Role, State
from triptych.services.gateway.routing.peer import Peer

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 1.0  # The most that a frozen arbiter delays a request.
PAUSE_SECONDS = 5.0  # How long an arbiter that has failed is not called.


class QuotaArbiter:
    """Gateways that know the same replicas choose the same one, with no election."""

    def __init__(self, peers: Callable[[], list[Peer]]) -> None:
        self._peers = peers
        self._failed_address = ""
        self._paused_until = 0.0

    def choose(self) -> Peer | None:
        """Prefers a store, which all models share and no upgrade of a model replaces."""
        # In an upgrade, a replica may be incompatible with only some of the gateways.
        states = (State.READY, State.INCOMPATIBLE)
        peers = [peer for peer in self._peers() if peer.listed and peer.status.state in states]
        return min(peers, key=lambda p: (p.status.role != Role.STORE, p.status.id), default=None)

    async def sync(self, request: SyncQuotaRequest) -> SyncQuotaReply | None:
        """Returns None if no arbiter answers."""
        peer = self.choose()
        if not peer:
            return None
        if peer.status.address == self._failed_address and time.monotonic() < self._paused_until:
            return None
        try:
            reply: SyncQuotaReply = await peer.replica.SyncQuota(
                request, timeout=TIMEOUT_SECONDS, metadata=peer.metadata
            )
        except grpc.aio.AioRpcError as error:
            self._pause(peer, error.code())
        except grpc.aio.UsageError:
            pass  # The peer has left, and its channel has closed.
        except asyncio.CancelledError:
            if is_own_cancellation():
                raise
        else:
            return reply
        return None

    def _pause(self, peer: Peer, code: grpc.StatusCode) -> None:
        log.warning("%s gave %s, so this gateway counts quotas alone.", peer.status.id, code.name)
        self._failed_address = peer.status.address
        self._paused_until = time.monotonic() + PAUSE_SECONDS
        peer.poll_due.set()
