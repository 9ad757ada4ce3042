"""Decides when a replica's events go out.

A frame costs the LM, the gateway and the client far more than a token in it does, and on a CPU
they all take that from the model. So the more streams there are, the more tokens share a frame.
"""

from triptych.services.lm.events import Event, NewToken
from triptych.services.lm.sequence import Sequence

SECONDS_PER_STREAM = 0.03
LONGEST_HOLD_SECONDS = 0.3

Events = list[tuple[Sequence, Event]]


class Pacer:
    """Holds back tokens from the middle of answers, so that several share a frame."""

    def __init__(self) -> None:
        self._held: Events = []
        self._last_sent = 0.0

    def release(self, events: Events, streams: int, now: float, step_seconds: float) -> Events:
        """Returns what should go out now, given that the next chance is a step away."""
        self._held += events
        interval = min(LONGEST_HOLD_SECONDS, streams * SECONDS_PER_STREAM)
        if not self._held:
            return []
        if now + step_seconds >= self._last_sent + interval:
            due, self._held, self._last_sent = self._held, [], now
            return due
        urgent = {s for s, e in events if not isinstance(e, NewToken) or e.first or e.last}
        if not urgent:
            return []
        due = [pair for pair in self._held if pair[0] in urgent]
        self._held = [pair for pair in self._held if pair[0] not in urgent]
        return due
