"""Chooses a replica for a piece of work."""

import bisect
import heapq
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

from triptych.runners.interface.request import BLOCK_TOKENS
from triptych.services.gateway.routing.peer import Peer

# Costs are in tokens of prefill. Sharing a replica with one more stream costs about this many.
STREAM_COST = 64
# Moving a token's KV is far cheaper than computing it.
TRANSFER_COST = 1 / 16


def assign_units(encoders: Sequence[Peer], waiting: int) -> Iterator[tuple[Peer, int]]:
    """Yields encoders with room, soonest finish first, each with a place in the shrinking queue.

    An encoder skips the units that full ones will finish sooner, and may get none. So a slow
    encoder helps with a long queue, and never holds up a unit. Adds to each encoder's `units`.
    """
    free = [(_finish(p), i, p) for i, p in enumerate(encoders) if p.units < p.max_units]
    if not free:
        return
    heapq.heapify(free)
    # A full encoder has at least two units to finish first.
    soonest_from_full = 3 * min(map(attrgetter("unit_seconds"), encoders))
    while free and waiting:
        finish, index, peer = heapq.heappop(free)
        place = 0 if finish < soonest_from_full else _finished_by(encoders, finish)
        if place >= waiting:
            return
        waiting -= 1
        peer.units += 1
        yield peer, place
        if peer.units < peer.max_units:
            heapq.heappush(free, (_finish(peer), index, peer))


def _finish(peer: Peer) -> float:
    return (peer.units + peer.others_units + 1) * peer.unit_seconds


def _finished_by(encoders: Sequence[Peer], seconds: float) -> int:
    """How many more units the encoders that are full now will have finished by then."""
    full = (peer for peer in encoders if peer.units >= peer.max_units)
    return sum(max(0, int(seconds / p.unit_seconds) - p.units - p.others_units) for p in full)


def pick_lm(peers: Sequence[Peer], keys: Sequence[bytes], miss_cost: float) -> Peer:
    """Weighs each replica's load against the part of the prompt that it has not seen."""
    if len(peers) == 1:
        return peers[0]

    best, least, block_cost = peers[0], math.inf, BLOCK_TOKENS * miss_cost
    for peer in peers:
        load = peer.prefill_tokens + STREAM_COST * (peer.streams + peer.others_streams)
        # To win it must know more keys than this, which one look-up can rule out.
        bar = len(keys) - (least - load) / block_cost
        if bar < 0 or (bar < len(keys) and keys[int(bar)] in peer.prefixes):
            best, least = peer, load + _unseen(peer, keys) * block_cost
    for key in reversed(keys):
        best.prefixes[key] = None
        best.prefixes.move_to_end(key)
    for _ in range(len(best.prefixes) - best.load.kv_blocks):
        best.prefixes.popitem(last=False)
    return best


def _unseen(peer: Peer, keys: Sequence[bytes]) -> int:
    """Heads of prefixes are forgotten last, so the known keys come first."""
    seen = peer.prefixes
    if not keys or keys[0] not in seen:
        return len(keys)
    return len(keys) - bisect.bisect_left(keys, True, key=lambda key: key not in seen)
