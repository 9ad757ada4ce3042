"""The state that every task keeps for an admitted request."""

import contextlib
from dataclasses import dataclass, field

from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.pipeline.adapters import LoraAdapter
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.result import RequestResult
from triptych.services.runtime.fairness import Share
from triptych.services.runtime.identity import MmHasher


@dataclass(frozen=True)
class RequestContext:
    """One admitted request's ticket, records, share, adapter and cache salt."""

    ticket: AdmissionTicket
    timeline: Timeline
    result: RequestResult
    held: contextlib.ExitStack  # This stack is unwound when the client's call ends.
    share: Share
    adapter: LoraAdapter
    mm_hasher: MmHasher
    # This stack is unwound once the request's prompt has been computed, or else with `held`.
    until_prefill: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # The units that the request has asked for. To find one of them again is no reuse.
    claimed_units: set[bytes] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.held.enter_context(self.until_prefill)

    @property
    def prefix_salt(self) -> bytes:
        """Keeps the prefix cache's blocks apart between cache salts, and between adapters."""
        return b"%b/%b" % (self.mm_hasher.salt, self.adapter.digest)
