"""One request's stream to one LM replica."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import cast

from triptych.protos.internal import lm_pb2
from triptych.services.gateway.routing.peer import Peer


class LmCall:
    """A Generate stream to an LM replica. Closing it frees all that the request holds there."""

    def __init__(self, peer: Peer, start: lm_pb2.Start) -> None:
        self.peer, self.replica, self.opened = peer, peer.status.id, time.monotonic()
        self._commands: asyncio.Queue[lm_pb2.LmCommand | None] = asyncio.Queue()
        self._send(lm_pb2.LmCommand(start=start))
        self._call = peer.lm.Generate(self._outgoing(), metadata=peer.metadata)
        self._tracked = peer.track(self._call)
        self._renewal: asyncio.TimerHandle | None = None
        self._closed = False
        self.prefill_tokens = 0 if start.HasField("ticket") else len(start.tokens)
        peer.prefill_tokens += self.prefill_tokens
        peer.streams += 1

    async def _outgoing(self) -> AsyncIterator[lm_pb2.LmCommand]:
        while command := await self._commands.get():
            yield command

    def _send(self, command: lm_pb2.LmCommand) -> None:
        self._commands.put_nowait(command)

    def send_ready(self, mm_hash: bytes, entry: bytes) -> None:
        """Tells the replica that a unit is encoded. An empty entry means that the store has it."""
        if entry:
            self._send(lm_pb2.LmCommand(embedding=lm_pb2.Embedding(mm_hash=mm_hash, entry=entry)))
        else:
            self._send(lm_pb2.LmCommand(ready=mm_hash))

    async def receive(self) -> lm_pb2.LmEvent:
        """Returns the replica's next event. Raises PeerError."""
        return cast(lm_pb2.LmEvent, await self._tracked.wait(self._call.read()))

    def keep_renewing_lease(self, seconds: float) -> None:
        self._send(lm_pb2.LmCommand(renew=True))
        loop = asyncio.get_running_loop()
        self._renewal = loop.call_later(seconds / 3, self.keep_renewing_lease, seconds)

    def end_prefill(self) -> None:
        """Stops counting this call's prompt in the replica's prefill load."""
        self.peer.prefill_tokens -= self.prefill_tokens
        self.prefill_tokens = 0

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self.end_prefill()
        self.peer.streams -= 1
        if self._renewal:
            self._renewal.cancel()
        self._tracked.close()
        self._commands.put_nowait(None)
