"""The errors that the client raises."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from google.rpc import status_pb2

from triptych.protos.v1.inference_pb2 import ErrorDetail


class TriptychError(Exception):
    """The base of every error that a call raises.

    `code` is the server's name for the cause, such as "invalid_media", if it gave one.
    `field` is the part of the request at fault, if one is.
    """

    def __init__(self, message: str, code: str = "", field: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.field = field


class InvalidRequestError(TriptychError):
    """The request is at fault, so sending it again will not help."""


class MediaNotFoundError(InvalidRequestError):
    """The cluster no longer has the embeddings behind some of the request's handles."""

    missing: Sequence[int] = ()  # Their indices among the request's files.


class AuthenticationError(TriptychError):
    """The API key is missing or wrong."""


class OverloadedError(TriptychError):
    """The gateway is full, or the caller's tenant is at a limit. The request may be sent again
    after `retry_after`."""

    retry_after: float = 1.0  # In seconds.


class UnavailableError(TriptychError):
    """No gateway answers, it has no replica for a stage, or a lost stream cannot be resumed."""


class DeadlineError(TriptychError):
    """The call's time ran out."""


_REASONS = ErrorDetail.DESCRIPTOR.enum_types_by_name["Reason"].values_by_number
_BY_CODE = {
    "overloaded": OverloadedError,
    "rate_limit_exceeded": OverloadedError,
    "media_not_found": MediaNotFoundError,
}
_BY_GRPC_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.CANCELLED: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
}


def _trailers(failure: grpc.RpcError) -> dict[str, Any]:
    pairs: Any = failure.trailing_metadata() or ()
    return dict(tuple(pairs))


def error_detail(failure: grpc.RpcError) -> ErrorDetail:
    """What the gateway said of a failure. It is empty if the failure did not come from one."""
    detail = ErrorDetail()
    status = _trailers(failure).get("grpc-status-details-bin", b"")
    for packed in status_pb2.Status.FromString(status).details:
        packed.Unpack(detail)
    return detail


def typed_error(failure: grpc.RpcError) -> TriptychError:
    detail = error_detail(failure)
    reason = _REASONS.get(detail.reason) if detail.reason else None
    code = reason.name.removeprefix("REASON_").lower() if reason else ""
    kind = _BY_CODE.get(code) or _BY_GRPC_STATUS.get(failure.code(), TriptychError)
    error = kind(failure.details() or "", code, detail.field)
    if isinstance(error, OverloadedError):
        error.retry_after = float(_trailers(failure).get("retry-after", 1))
    if isinstance(error, MediaNotFoundError):
        error.missing = list(detail.missing_media)
    return error


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise typed_error(failure) from None
