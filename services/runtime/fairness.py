"""Fair sharing of a queue among tenants, and among each tenant's requests."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    """Whom a piece of work is for. It travels with the work to every queue."""

    tenant: str = ""  # A name, never a key. A server without keys has one tenant, "".
    weight: float = 1.0
    priority: int = 0  # It orders a tenant's own requests, lowest first.
    request_id: str = ""
