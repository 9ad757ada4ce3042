"""Triptych: a disaggregated serving cluster for multimodal models.

docs/reference/api.md lists the supported surface, which includes the names here. Every module that
it does not list is internal, and may change in any release.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "DeadlineError",
    "GenerateStage",
    "Handle",
    "InvalidRequestError",
    "MediaNotFoundError",
    "OverloadedError",
    "TriptychError",
    "UnavailableError",
    "audio",
    "image",
    "message",
    "video",
]

if TYPE_CHECKING:
    from triptych.services.bulk.ray_data import GenerateStage
    from triptych.services.client.clients import AsyncClient, Client
    from triptych.services.client.errors import (
        AuthenticationError,
        DeadlineError,
        InvalidRequestError,
        MediaNotFoundError,
        OverloadedError,
        TriptychError,
        UnavailableError,
    )
    from triptych.services.client.requests import Handle, audio, image, message, video
else:
    _is_client_alone = not Path(__file__).with_name("services").joinpath("bulk").is_dir()
    if _is_client_alone:
        __all__.remove("GenerateStage")

    def __getattr__(name: str) -> object:
        """Imports a client name on first use, so that a service does not import the client."""
        if name == "GenerateStage" and _is_client_alone:
            raise ImportError("GenerateStage needs all of Triptych; only its client is installed")
        files = ("client.errors", "client.requests", "client.clients", "bulk.ray_data")
        for file in files if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"triptych.services.{file}"), name):
                return getattr(module, name)
        raise AttributeError(f"module 'triptych' has no attribute {name!r}")
