"""What belongs to one admitted request, whichever task it is for."""

import contextlib
from dataclasses import dataclass

from triptych.services.gateway.adapters import Adapter
from triptych.services.gateway.admission import Ticket
from triptych.services.gateway.timeline import Timeline
from triptych.services.identity import Namer


@dataclass(frozen=True)
class Scope:
    ticket: Ticket
    timeline: Timeline
    held: contextlib.ExitStack  # Unwound when the call ends.
    priority: int
    adapter: Adapter
    namer: Namer

    @property
    def prefix_salt(self) -> bytes:
        return b"%b/%b" % (self.namer.salt, self.adapter.digest)
