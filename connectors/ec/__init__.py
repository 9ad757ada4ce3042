"""The EC connector: embeddings by mm_hash, from encoders to prefill."""

from collections.abc import Callable, Sequence

from triptych.connectors.ec.files import FileConnector
from triptych.connectors.ec.interface import EcConnector, EcError
from triptych.connectors.ec.store import StoreConnector

__all__ = ["STORE_URL", "EcConnector", "EcError", "open_connector"]

STORE_URL = "store://"


def open_connector(url: str, shards: Callable[[], Sequence[str]]) -> EcConnector:
    """`shards` gives the store replicas' addresses at the moment. Raises EcError."""
    if url == STORE_URL:
        return StoreConnector(shards)
    if url.startswith("file://"):
        return FileConnector.from_url(url)
    raise EcError(f"the EC connector {url!r} is unknown; use {STORE_URL} or file:///FOLDER")
