"""Triptych: a disaggregated serving cluster for multimodal models.

docs/api.md lists the supported surface, which includes the names here. Every module that it does
not list is internal, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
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

if TYPE_CHECKING:
    from triptych.services.client import (
        AsyncClient,
        AuthenticationError,
        Client,
        DeadlineError,
        InvalidRequestError,
        OverloadedError,
        TriptychError,
        UnavailableError,
        image,
        message,
    )
else:

    def __getattr__(name: str) -> object:
        """Late, so that a service does not import the client."""
        if name not in __all__:
            raise AttributeError(f"module 'triptych' has no attribute {name!r}")
        return getattr(importlib.import_module("triptych.services.client"), name)
