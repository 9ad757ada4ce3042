"""The errors that the client raises."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from google.rpc import status_pb2

from triptych.protos.v1.inference_pb2 import ErrorDetail


class TriptychError(Exception):
    """`code` is the server's name for the cause, such as "invalid_media", if it gave one.
    `field` is the part of the request at fault, if one is."""

    def __init__(self, message: str, code: str = "", field: str = "") -> None:
        super().__init__(message)
        self.code, self.field = code, field


class InvalidRequestError(TriptychError):
    """Sending the same request again will not help."""


class MediaNotFoundError(InvalidRequestError):
    missing: Sequence[int] = ()  # Places among the request's files, whose handles no longer work.


class AuthenticationError(TriptychError):
    pass


class OverloadedError(TriptychError):
    retry_after: float = 1.0  # In seconds.


class UnavailableError(TriptychError):
    """No gateway answers, or it has no replica for a stage."""


class DeadlineError(TriptychError):
    pass


_BY_CODE = {"overloaded": OverloadedError, "media_not_found": MediaNotFoundError}
_KINDS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.CANCELLED: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
}


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        pairs: Any = failure.trailing_metadata() or ()
        trailers, detail = dict(tuple(pairs)), ErrorDetail()
        for packed in status_pb2.Status.FromString(
            trailers.get("grpc-status-details-bin", b"")
        ).details:
            packed.Unpack(detail)
        name = ErrorDetail.DESCRIPTOR.enum_types_by_name["Reason"].values_by_number.get(
            detail.reason
        )
        code = name.name.removeprefix("REASON_").lower() if name and detail.reason else ""
        kind = _BY_CODE.get(code) or _KINDS.get(failure.code(), TriptychError)
        error = kind(failure.details() or "", code, detail.field)
        if isinstance(error, OverloadedError):
            error.retry_after = float(trailers.get("retry-after", 1))
        if isinstance(error, MediaNotFoundError):
            error.missing = list(detail.missing_media)
        raise error from None
