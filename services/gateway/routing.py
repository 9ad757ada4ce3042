"""Chooses a replica for a piece of work."""

import bisect
from collections.abc import Sequence

from triptych.runners.request import BLOCK_TOKENS
from triptych.services.gateway.peers import Peer

# Costs are in tokens of prefill. Sharing a replica with one more stream costs about this many.
STREAM_COST = 64
# Moving a token's KV is far cheaper than computing it.
TRANSFER_COST = 1 / 16


def pick_encoder(encoders: Sequence[Peer]) -> Peer | None:
    """The one that would finish a unit soonest, or None if that one has enough in hand.

    Units wait here rather than in an encoder's queue, so that a new encoder takes its share at
    once. Two batches in hand keep an encoder from idling between them.
    """
    # One that is not yet measured is taken to be as fast as the fastest.
    fastest = min(filter(None, (peer.gauge("unit_seconds") for peer in encoders)), default=1.0)
    best = min(encoders, key=lambda p: (p.units + 1) * (p.gauge("unit_seconds") or fastest))
    return best if best.units < 2 * best.gauge("batch_units") else None


def pick_lm(peers: Sequence[Peer], keys: Sequence[bytes], miss_cost: float) -> Peer:
    """Weighs each replica's load against the part of the prompt that it has not seen."""
    if len(peers) == 1:
        return peers[0]

    def cost(peer: Peer) -> float:
        # Heads of prefixes are forgotten last, so the known keys come first.
        known = bisect.bisect_left(keys, True, key=lambda key: key not in peer.prefixes)
        unseen = (len(keys) - known) * BLOCK_TOKENS
        return unseen * miss_cost + peer.prefill_tokens + STREAM_COST * peer.streams

    best = min(peers, key=cost)
    for key in reversed(keys):
        best.prefixes[key] = None
        best.prefixes.move_to_end(key)
    for _ in range(len(best.prefixes) - int(best.gauge("kv_blocks"))):
        best.prefixes.popitem(last=False)
    return best
