"""Digests that say what may be shared: between replicas, and between requests."""

from dataclasses import dataclass

from blake3 import blake3

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.media import UnitData
from triptych.runners.interface.precision import FLOAT32_STATE, Precision
from triptych.runners.interface.request import BLOCK_TOKENS

# Raise this when replicas of the old and the new code can no longer serve one request together.
PROTOCOL = 11


def model_identity(family: ModelFamily, precision: Precision) -> str:
    encoding = family.encoder_spec.version if family.encoder_spec else "text"
    # `auto` means int16 or float32 by the processor, and their embeddings agree to about four
    # digits. Under one name, stored embeddings and handles serve both.
    named = Precision.FLOAT32 if precision in FLOAT32_STATE else precision
    return f"{family.checkpoint.digest} {named} {encoding}"


def compatibility_id(family: ModelFamily, precision: Precision) -> str:
    model = model_identity(family, precision)
    identity = f"{PROTOCOL} {BLOCK_TOKENS} {family.tier} {precision} {model}"
    return blake3(identity.encode()).hexdigest(8)


def content_digest(unit: UnitData) -> bytes:
    return blake3(f"{unit.shape}\n".encode()).update(unit.data).digest()


@dataclass(frozen=True)
class MmHasher:
    """Computes mm_hashes, from all that changes a unit's embedding or who may share it.
    PROTOCOL is no part of that, so that stored embeddings outlive an upgrade."""

    model: str
    salt: bytes = b""
    adapter: bytes = b""  # The digest of the adapter's encoder part.

    def mm_hash(self, digest: bytes) -> bytes:
        identity = f"{self.model} {self.salt.hex()} {self.adapter.hex()}\n"
        return blake3(identity.encode() + digest).digest()


def cache_salt(scope: str, salt: str) -> bytes:
    """Requests share cached work only if this is equal. `scope` is their tenant's cache scope."""
    if not scope and not salt:
        return b""
    return blake3(f"{len(scope)} {scope}{salt}".encode()).digest()
