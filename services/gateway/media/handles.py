"""A handle stands for a file whose embeddings are in the store.

It has what a header would tell of the file, its options, and digests of its units' content. The
reader's own salt and model turn those into hashes, so it opens nothing of another tenant's.
"""

import base64

from pydantic import BaseModel, ConfigDict, ValidationError

from triptych.runners.interface.media import MediaMetadata, ProcessingOptions
from triptych.services.gateway.request.errors import MediaError

PREFIX = "triptych:1:"  # With the format's version.
MAX_LENGTH = 1 << 20


class Handle(BaseModel):
    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False
    )

    facts: MediaMetadata
    options: ProcessingOptions
    size: tuple[int, int]  # As processed, which shows if the same options now mean another.
    digests: tuple[bytes, ...]

    def write(self) -> str:
        text = self.model_dump_json(exclude_defaults=True)
        return PREFIX + base64.urlsafe_b64encode(text.encode()).decode()

    @classmethod
    def read(cls, text: str) -> "Handle":
        try:
            if text.startswith(PREFIX) and len(text) <= MAX_LENGTH:
                return cls.model_validate_json(base64.urlsafe_b64decode(text.removeprefix(PREFIX)))
        except (ValueError, ValidationError):
            pass
        raise MediaError("not a handle from Encode")
