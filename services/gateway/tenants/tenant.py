"""A tenant, as a gateway's calls see it."""

from dataclasses import dataclass, field

from triptych.services.config.settings import TenantLimits

ANY_PRIORITY = -(2**31)
NO_LIMITS = TenantLimits()


@dataclass(frozen=True)
class Tenant:
    """The defaults are those of a server without keys, which has one tenant."""

    name: str = ""  # It is public: logs and metrics show it.
    weight: float = 1.0
    fraction: float = 1.0  # Its weight over the sum of all tenants' weights.
    models: tuple[str, ...] | None = None  # The keys or names of those it may use. None means all.
    best_priority: int = ANY_PRIORITY
    limits: TenantLimits = NO_LIMITS
    # Calls share cached work only if this is equal. It may be a key, so only its hash may leave.
    cache_scope: str = field(default="", repr=False)
