"""The Python client. Import its names from `triptych`; these modules are internal."""

from triptych.services.client.clients import AsyncClient, Client
from triptych.services.client.errors import (
    AuthenticationError,
    DeadlineError,
    InvalidRequestError,
    OverloadedError,
    TriptychError,
    UnavailableError,
)
from triptych.services.client.requests import image, message

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "DeadlineError",
    "InvalidRequestError",
    "OverloadedError",
    "TriptychError",
    "UnavailableError",
    "image",
    "message",
]
