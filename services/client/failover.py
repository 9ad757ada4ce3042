"""Takes a call to another gateway when its own is lost. The two clients share this, and add I/O."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.client import errors
from triptych.services.client.handles import HandleFallback

# A call that has had no piece goes round the addresses this often. One address may stand for
# several gateways, and more rounds would only delay the news that no server runs.
ROUNDS = 3
ROUND_SECONDS = 0.25  # The pause between rounds, which lets a channel connect again.

# With no ErrorDetail, these come from gRPC or a proxy, and say that the connection was lost.
_LOST = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
)


@dataclass
class Gateways:
    """What all of a client's calls share."""

    stubs: Sequence[Any]
    metadata: tuple[tuple[str, str], ...]
    resume_seconds: float
    current: int = 0  # New calls start at this stub, until one of them loses it.
    closed: bool = False


class Attempts:
    """One call's attempts. `start` one within `recovering`; if it fails, wait `pause` and repeat.

    It owns the request. A stream's pieces are noted in the request's `resume`, so sending that
    again goes on where the last piece ended.
    """

    def __init__(
        self, gateways: Gateways, method: str, request: Any, timeout: float | None
    ) -> None:
        self._gateways = gateways
        self._method = method
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._index = gateways.current
        self.pause = 0.0
        self._failures = 0  # The attempts that have failed since the last piece.
        self._lost_at = 0.0  # When the first of those failed.
        self._begun = False  # Whether a stream's first piece has come.
        self.complete = False  # Whether its last piece has come.
        self._handles: HandleFallback | None = None
        self._received: dict[int, api.ReceivedChoice] = {}
        if isinstance(request, api.GenerateRequest):
            self._handles = HandleFallback(request)
            self._received = {choice.index: choice for choice in request.resume.choices}

    def start(self) -> Any:
        """Calls the method, and returns what its stub does."""
        if self._gateways.closed and self._failures:
            raise errors.UnavailableError("the client was closed")
        self.pause = 0.0
        method = getattr(self._gateways.stubs[self._index], self._method)
        timeout = self._deadline and self._deadline - time.monotonic()
        return method(self._request, timeout=timeout, metadata=self._gateways.metadata)

    def receive(self, piece: api.GenerateResponse) -> api.GenerateResponse:
        """Notes a stream's piece, and returns it."""
        resume = self._request.resume
        if piece.resume_token:
            resume.token = piece.resume_token
        self._begun = True
        self._failures = 0
        self.complete = piece.HasField("usage")
        for choice in piece.choices:
            if (received := self._received.get(choice.index)) is None:
                received = self._received[choice.index] = resume.choices.add(index=choice.index)
            received.token_ids.extend(choice.token_ids)
            received.finished = bool(choice.finish_reason)
        return piece

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """Types the block's errors, and swallows one after which there may be another attempt."""
        try:
            yield
        except grpc.RpcError as failure:
            error = errors.typed_error(failure)
            was_resuming = self._begun and self._failures > 0
            if self.complete or self._can_recover(failure, error):
                return
            if was_resuming and isinstance(
                error, errors.InvalidRequestError | errors.OverloadedError
            ):
                # The caller's request is not at fault, and may be sent again from its start.
                cause = f"the stream was lost, and cannot be resumed: {error}"
                raise errors.UnavailableError(cause, "unavailable") from error
            raise error from None

    def _can_recover(self, failure: grpc.RpcError, error: errors.TriptychError) -> bool:
        if self._gateways.closed:
            return False
        if isinstance(error, errors.MediaNotFoundError):
            return bool(self._handles and self._handles.restore_files(error.missing))
        if isinstance(error, errors.OverloadedError):
            # The gateways that are left get all the streams of a lost one at once.
            return self._begun and self._move_on(error.retry_after)
        detail = errors.error_detail(failure)
        is_lost = detail.draining or (not detail.reason and failure.code() in _LOST)
        return is_lost and self._move_on()

    def _move_on(self, round_seconds: float = ROUND_SECONDS) -> bool:
        """Turns to the next address. Returns whether another attempt is allowed."""
        gateways = self._gateways
        now = time.monotonic()
        failed = self._index
        self._index = (failed + 1) % len(gateways.stubs)
        if gateways.current == failed:
            gateways.current = self._index
        self._lost_at = self._lost_at if self._failures else now
        self._failures += 1
        rounds, within_round = divmod(self._failures, len(gateways.stubs))
        self.pause = 0.0 if within_round else round_seconds
        if self._deadline and now + self.pause >= self._deadline:
            return False
        if self._begun:
            return now - self._lost_at < gateways.resume_seconds
        return rounds < ROUNDS
