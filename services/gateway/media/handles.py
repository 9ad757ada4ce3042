"""A handle stands for a file whose embeddings are in the store.

It has what a header would tell of the file, its options, and digests of its units' content. The
reader's own salt and model turn those into hashes, so it opens nothing of another tenant's.
"""

import base64
import contextlib

from pydantic import BaseModel, ConfigDict

from triptych.runners.interface.media import MediaMetadata, ProcessingOptions
from triptych.services.media.errors import MediaError

PREFIX = "triptych:1:"  # The prefix includes the format's version.
MAX_LENGTH = 1 << 20


class Handle(BaseModel):
    """Describes an encoded file. Clients keep its JSON, so its field names must not change."""

    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False
    )

    facts: MediaMetadata
    options: ProcessingOptions
    size: tuple[int, int]  # The processed size shows if the options have come to mean another.
    digests: tuple[bytes, ...]

    def serialize(self) -> str:
        text = self.model_dump_json(exclude_defaults=True)
        return PREFIX + base64.urlsafe_b64encode(text.encode()).decode()

    @classmethod
    def parse(cls, text: str) -> "Handle":
        with contextlib.suppress(ValueError):  # Pydantic's ValidationError is one.
            if text.startswith(PREFIX) and len(text) <= MAX_LENGTH:
                return cls.model_validate_json(base64.urlsafe_b64decode(text.removeprefix(PREFIX)))
        raise MediaError("not a handle from Encode")
