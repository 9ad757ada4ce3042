"""The threads on which an encoder decodes files."""

from triptych.connectors.background import DECODING_NICENESS
from triptych.services.runtime.fair_threads import FairThreads

CLIP_SECONDS = 60
CLIP_BYTES = 2 << 20  # A minute of uncompressed speech.


class DecodingThreads:
    """Three sets of threads, so that no file waits for the whole of a far longer one.

    A document gives up its thread between pages. A video or a sound cannot, since its worker
    process holds the decoder's state. So those have threads of their own, and short ones have
    theirs apart from long ones.
    """

    def __init__(self, count: int) -> None:
        self.count = count  # In each set.
        self.pages = FairThreads(count, "page-decoder", DECODING_NICENESS)
        self._clips = FairThreads(count, "clip-decoder", DECODING_NICENESS)
        self._long_files = FairThreads(count, "long-decoder", DECODING_NICENESS)

    def for_duration(self, seconds: float) -> FairThreads:
        return self._clips if seconds <= CLIP_SECONDS else self._long_files

    def for_recording(self, size: int) -> FairThreads:
        """Chooses by the file's bytes, since a recording's duration is not known beforehand."""
        return self._clips if size <= CLIP_BYTES else self._long_files

    def close(self) -> None:
        self.pages.close()
        self._clips.close()
        self._long_files.close()
