"""What the router knows of one replica's work. It has no channel, so a simulation can use it."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

from triptych.services.runtime.load import Load


class PeerLoad:
    """A replica's last report of its load, and the work that this gateway has there."""

    def __init__(self) -> None:
        self.load = Load()
        # These count this gateway's work in flight on the replica, and are fresher than any poll.
        self.units = self.streams = self.prefill_tokens = self.kv_blocks = 0
        self.files = self.others_files = 0  # Those that an encoder is decoding.
        # The last poll gives other gateways' work there, and an encoder's capacity and speed.
        self.others_units = self.others_streams = self.others_kv_blocks = self.max_units = 0
        self.unit_seconds = 1.0
        # The block hashes sent to the replica, least recent first, are a guess at its prefix cache.
        self.prefixes: OrderedDict[bytes, None] = OrderedDict()

    def take_report(
        self, load: Load, units: int = 0, streams: int = 0, kv_blocks: int = 0, files: int = 0
    ) -> None:
        """The counts were this gateway's own when it asked for the report."""
        self.load, running = load, load.requests_running + load.requests_waiting
        self.others_streams = max(0, running - max(streams, self.streams))
        self.others_units = max(0, load.units_pending - max(units, self.units))
        self.others_files = max(0, load.files_pending - max(files, self.files))
        # This includes the blocks that this gateway's answers have grown by.
        self.others_kv_blocks = max(0, load.kv_blocks_used - max(kv_blocks, self.kv_blocks))
        self.max_units = 2 * load.batch_units  # An encoder never idles between two batches.
        self.unit_seconds = load.unit_seconds or 1.0

    def remember_prefix(self, hashes: Sequence[bytes]) -> None:
        """Notes that the replica's prefix cache will have these blocks."""
        for block_hash in reversed(hashes):  # As there, a prefix's tail is evicted before its head.
            self.prefixes[block_hash] = None
            self.prefixes.move_to_end(block_hash)
        for _ in range(len(self.prefixes) - self.load.kv_blocks):
            self.prefixes.popitem(last=False)

    def cached_blocks(self, hashes: Sequence[bytes]) -> int:
        """A guess at how many of a prompt's leading blocks the replica has."""
        if not hashes or hashes[0] not in self.prefixes:
            return 0
        return bisect.bisect_left(hashes, True, key=lambda key: key not in self.prefixes)
