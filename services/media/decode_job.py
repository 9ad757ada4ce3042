"""What a gateway tells an encoder about a file that is to be decoded."""

from collections.abc import Sequence

from pydantic import BaseModel

from triptych.runners.interface.media import MediaMetadata, ProcessingOptions
from triptych.services.config.settings import Limits


class DecodeJob(BaseModel, frozen=True):
    pages: Sequence[tuple[int, MediaMetadata]]  # Each page's index, and what its header says.
    options: ProcessingOptions
    limits: Limits  # A gateway's limits can change while an encoder runs.
    # A sound that turns out to take more tokens than this is only measured, and gets no units.
    max_tokens: int | None = None
