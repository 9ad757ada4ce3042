"""One request's stream to one LM replica."""

import asyncio
import time
from collections.abc import AsyncIterator

import grpc

from triptych.protos.internal import lm_pb2
from triptych.services.gateway.peers import Peer


class LegError(Exception):
    def __init__(self, peer: Peer, code: grpc.StatusCode, details: str | None) -> None:
        super().__init__(f"{peer.status.id}: {details}")
        self.code = code


class Leg:
    """Closing it frees all that the request holds on that replica."""

    def __init__(self, peer: Peer, start: lm_pb2.Start) -> None:
        self.peer, self.replica, self.opened = peer, peer.status.id, time.monotonic()
        self._commands: asyncio.Queue[lm_pb2.LmCommand | None] = asyncio.Queue()
        self.send(lm_pb2.LmCommand(start=start))
        self._call = peer.lm.Generate(self._outgoing())
        self._renewal: asyncio.TimerHandle | None = None
        self._closed = False
        self.prefill_tokens = 0 if start.HasField("ticket") else len(start.tokens)
        peer.prefill_tokens += self.prefill_tokens
        peer.streams += 1

    async def _outgoing(self) -> AsyncIterator[lm_pb2.LmCommand]:
        while command := await self._commands.get():
            yield command

    def send(self, command: lm_pb2.LmCommand) -> None:
        self._commands.put_nowait(command)

    async def receive(self) -> lm_pb2.LmEvent:
        try:
            event = await self._call.read()
        except grpc.aio.AioRpcError as error:
            self.peer.note_failure(error)
            raise LegError(self.peer, error.code(), error.details()) from None
        except asyncio.CancelledError:
            # gRPC also raises this for a call that a stopping server, or a failed write, ended.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            event = None
        if not isinstance(event, lm_pb2.LmEvent):
            raise LegError(self.peer, grpc.StatusCode.UNAVAILABLE, "the stream ended early")
        return event

    def keep_lease(self, seconds: float) -> None:
        self.send(lm_pb2.LmCommand(renew=True))
        self._renewal = asyncio.get_running_loop().call_later(seconds / 3, self.keep_lease, seconds)

    def end_prefill(self) -> None:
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
        self._call.cancel()
        self._commands.put_nowait(None)
