"""One request's call to one LM replica, within the gateway's session there."""

import asyncio
import time
from typing import Protocol

from grpc import StatusCode

from triptych.protos.internal import lm_pb2
from triptych.runners.interface.request import SampledToken
from triptych.services.config.topology import Role
from triptych.services.gateway.pipeline.lm_session import LmSession
from triptych.services.gateway.routing.peer import PeerError


class CallListener(Protocol):
    """Gets a call's news as it arrives, with no task in between."""

    def on_token(self, call: "LmCall", token: SampledToken | lm_pb2.SampledToken) -> None: ...

    def on_event(self, call: "LmCall", event: lm_pb2.LmEvent) -> None: ...

    def on_error(self, call: "LmCall", error: Exception) -> None:
        """Reports a PeerError, or an exception from one of the other two methods."""


class LmCall:
    """Counts in its replica's load until it is closed, which frees all that it holds there."""

    def __init__(
        self,
        session: LmSession,
        start: lm_pb2.Start,
        listener: CallListener,
        kv_blocks: int,
        is_retry: bool,
    ) -> None:
        """`kv_blocks` is a guess at how many blocks the prompt adds to those that are in use."""
        self.peer = peer = session.peer
        self.replica, self.opened = peer.status.id, time.monotonic()
        self._session, self._listener, self._is_retry = session, listener, is_retry
        self._number = session.open(self, start, confirm=is_retry)
        self._renewal: asyncio.TimerHandle | None = None
        self.closed = False
        self.ended = False  # Whether the replica has freed the call by itself.
        self.prefill_tokens = 0 if start.HasField("ticket") else len(start.tokens)
        # This is by the call and not by the replica's role, which may switch meanwhile.
        decodes = start.HasField("ticket") or start.max_local_prefill
        self.hands_off = not decodes and peer.status.role != Role.LM
        self._kv_blocks = kv_blocks
        peer.prefill_tokens += self.prefill_tokens
        peer.kv_blocks += kv_blocks
        peer.streams += 1

    def on_token(self, token_id: int) -> None:
        try:
            self._listener.on_token(self, SampledToken(token_id))
        except Exception as error:
            self._listener.on_error(self, error)

    def on_event(self, event: lm_pb2.LmEvent) -> None:
        try:
            if event.HasField("error"):
                self.ended, code = True, StatusCode[event.error.code]
                if code is StatusCode.UNAVAILABLE:
                    self.peer.mark_unreachable()
                raise PeerError(self.peer, code, event.error.cause, accepted=False)
            self._listener.on_event(self, event)
        except Exception as error:
            self._listener.on_error(self, error)

    def on_lost(self, error: PeerError) -> None:
        """Only a retry has its arrival confirmed. A first attempt is taken to have arrived."""
        self.ended = True
        accepted = error.accepted and (not self._is_retry or self._number <= self._session.accepted)
        self._listener.on_error(self, PeerError(self.peer, error.code, error.cause, accepted))

    def send_ready(self, ready: lm_pb2.Ready) -> None:
        if not self.closed:
            self._session.command(self._number).ready.CopyFrom(ready)

    def send_first_token(self, token_id: int) -> None:
        self._session.command(self._number).first_token = token_id

    def keep_renewing_lease(self, seconds: float) -> None:
        def renew() -> None:
            self._session.command(self._number).renew = True
            self.keep_renewing_lease(seconds)

        if self._renewal:
            self._renewal.cancel()
        self._renewal = asyncio.get_running_loop().call_later(seconds / 3, renew)

    def end_prefill(self) -> None:
        """Stops counting this call's prompt in the replica's prefill load."""
        self.peer.prefill_tokens -= self.prefill_tokens
        self.prefill_tokens = 0

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.end_prefill()
        self.peer.streams -= 1
        self.peer.kv_blocks -= self._kv_blocks
        if self._renewal:
            self._renewal.cancel()
        del self._session.calls[self._number]
        if not self.ended:
            self._session.command(self._number).close = True
