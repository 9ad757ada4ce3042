"""Digests that say what may be shared: between replicas, and between requests."""

from blake3 import blake3

from triptych.runners.models.family import Family, UnitData
from triptych.runners.precision import Precision
from triptych.runners.request import BLOCK_TOKENS

# Raise this when replicas of the old and the new code can no longer serve one request together.
PROTOCOL = 3


def _model_identity(family: Family, precision: Precision) -> str:
    vision = family.vision.version if family.vision else "text"
    return f"{family.checkpoint.digest} {precision} {vision}"


def compatibility_id(family: Family, precision: Precision) -> str:
    facts = f"{PROTOCOL} {BLOCK_TOKENS} {_model_identity(family, precision)}"
    return blake3(facts.encode()).hexdigest(8)


def mm_hash(family: Family, precision: Precision, unit: UnitData, salt: bytes = b"") -> bytes:
    """Covers the unit and all else that changes its embedding, but not the protocol, so that
    stored embeddings outlive an upgrade."""
    hasher = blake3(f"{_model_identity(family, precision)} {unit.shape}{salt.hex()}\n".encode())
    return hasher.update(unit.data).digest()


def cache_salt(tenant: str, chosen: str) -> bytes:
    """Requests share cached work only if this is equal. Empty if they have neither."""
    return blake3(f"{len(tenant)} {tenant}{chosen}".encode()).digest() if tenant or chosen else b""
