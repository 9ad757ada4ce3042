"""What belongs to one admitted request, whichever task it is for."""

import contextlib
from dataclasses import dataclass

from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.pipeline.adapters import LoraAdapter
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.result import RequestResult
from triptych.services.runtime.identity import MmHasher


@dataclass(frozen=True)
class RequestContext:
    ticket: AdmissionTicket
    timeline: Timeline
    result: RequestResult
    held: contextlib.ExitStack  # Unwound when the call ends.
    priority: int
    adapter: LoraAdapter
    mm_hasher: MmHasher

    @property
    def prefix_salt(self) -> bytes:
        return b"%b/%b" % (self.mm_hasher.salt, self.adapter.digest)
