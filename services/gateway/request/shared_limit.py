"""Divides one of a gateway's limits among tenants, so that none can fill it."""

from typing import NamedTuple

# Among several tenants, those that hold more than their weighted part may fill so much of a limit.
OPEN_FRACTION = 0.9
# So much of a limit is divided among all tenants by weight, and kept even for the idle ones.
KEPT_FRACTION = 0.05


class Claimant(NamedTuple):
    tenant: str
    fraction: float  # Its weight over the sum of all tenants' weights.


SOLE_TENANT = Claimant("", 1.0)


class SharedLimit:
    """Counts what each tenant holds of a limit.

    Any tenant may take from the open part. Past that, only a tenant that holds less than its
    weighted part may. So while several want more, each converges on that part as requests end.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held: dict[Claimant, int] = {}  # It has only those that hold some.

    def held_by(self, claimant: Claimant) -> int:
        return self._held.get(claimant, 0)

    def add(self, claimant: Claimant, amount: int) -> None:
        """A negative amount gives some back."""
        self.total += amount
        self._held[claimant] = self.held_by(claimant) + amount
        if not self._held[claimant]:
            del self._held[claimant]

    def has_room(
        self, claimant: Claimant, amount: int, *, limit: float, open_fraction: float, own: int = 0
    ) -> bool:
        """Whether a request that already holds `own` may take `amount` more.

        `open_fraction` is the part of the limit that is open to such a request.
        """
        if self.total == own:  # A lone request always fits.
            return True
        if claimant.fraction < 1:
            open_fraction = min(open_fraction, OPEN_FRACTION)
        open_part = limit * open_fraction
        total = self.total + amount
        if total <= open_part:
            return True
        held = self.held_by(claimant)
        if held == own:  # A small tenant's part may be less than its one request.
            return held + amount <= open_part and total <= limit
        others = {other: theirs for other, theirs in self._held.items() if other != claimant}
        active_fraction = claimant.fraction + sum(other.fraction for other in others)
        if held + amount > open_part * claimant.fraction / active_fraction:
            return False
        kept = limit * KEPT_FRACTION
        kept_in_use = sum(min(theirs, kept * other.fraction) for other, theirs in others.items())
        return total <= limit - max(0, kept * (1 - claimant.fraction) - kept_in_use)
