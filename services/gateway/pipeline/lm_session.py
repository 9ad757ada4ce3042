"""The one stream from this gateway to an LM replica, which carries all of its calls there."""

import asyncio
import contextlib
import itertools
from typing import Protocol, cast

from triptych.protos.internal import lm_pb2
from triptych.services.gateway.routing.peer import Peer, PeerError
from triptych.services.lm.wire import WINDOW_TOKENS


class SessionCall(Protocol):
    """Its methods must not raise, since they run in the task that reads for every call."""

    def on_token(self, token_id: int) -> None: ...

    def on_event(self, event: lm_pb2.LmEvent) -> None: ...

    def on_lost(self, error: PeerError) -> None: ...


class LmSession:
    """Commands that are sent while the last frame is being written share the next one."""

    def __init__(self, peer: Peer, sessions: dict[Peer, "LmSession"]) -> None:
        """It is in `sessions` until its stream breaks, which fails all of its calls."""
        self.peer, self._sessions = peer, sessions
        self.calls: dict[int, SessionCall] = {}
        self._numbers = itertools.count(1)
        self.accepted = 0  # The last call that the replica has confirmed.
        self._tokens_handled = 0  # Since the replica was last told.
        self._frame, self._unsent = lm_pb2.LmCommands(), asyncio.Event()
        self._stream = peer.lm.Session(metadata=peer.metadata)
        self._tracked = peer.track(self._stream)
        self._writer = asyncio.create_task(self._keep_writing())
        self._reader = asyncio.create_task(self._keep_reading())
        sessions[peer] = self

    def open(self, call: SessionCall, start: lm_pb2.Start, confirm: bool) -> int:
        """Starts a call, and returns its number. Take it out of `calls` when it ends."""
        self.calls[number := next(self._numbers)] = call
        self.command(number).start.CopyFrom(start)
        self._frame.confirm |= confirm
        return number

    def command(self, number: int) -> lm_pb2.LmCommand:
        """Adds a command to the next frame, for the caller to fill in."""
        self._unsent.set()
        return self._frame.commands.add(call=number)

    async def _keep_writing(self) -> None:
        with contextlib.suppress(Exception):  # The reader learns why the stream has broken.
            while await self._unsent.wait():
                self._unsent.clear()
                frame, self._frame = self._frame, lm_pb2.LmCommands()
                await self._stream.write(frame)

    async def _keep_reading(self) -> None:
        try:
            while True:
                self._dispatch(cast(lm_pb2.LmEvents, await self._tracked.wait(self._stream.read())))
        except PeerError as error:
            for call in list(self.calls.values()):
                call.on_lost(error)
        finally:
            del self._sessions[self.peer]
            self._writer.cancel()
            self._tracked.close()

    def _dispatch(self, frame: lm_pb2.LmEvents) -> None:
        self.accepted = max(self.accepted, frame.accepted)
        for number, token_id in zip(frame.token_calls, frame.token_ids, strict=True):
            if call := self.calls.get(number):
                call.on_token(token_id)
        for event in frame.events:
            if call := self.calls.get(event.call):
                call.on_event(event)
        self._tokens_handled += len(frame.token_ids)
        if self._tokens_handled >= WINDOW_TOKENS // 2:
            self._frame.tokens_handled += self._tokens_handled
            self._tokens_handled = 0
            self._unsent.set()
