"""The sizes that `triptych scale` chose. Ray's key-value store keeps them beyond our processes.

Each call to pin writes one record, so a reader sees all of its pools or none. The store cannot
compare and swap, so gateways only add records, and only the supervisor changes or deletes them.
"""

import contextlib
import json
import secrets
from collections.abc import Mapping
from typing import Any

from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.config.topology import SIZE_KEYS, Pool, PoolId, Size

# A record's key goes on with a serial number, by which later records overrule earlier ones. Its
# value is JSON, with a pin for each pool's name: `size`, and in `over` the config's keys of size.
PREFIX = "pin-2/"
# Version 1 had a key for each pool, which went on with its name. The value was that pool's pin.
VERSION_1_PREFIX = "pin-1/"


class PinnedSizes:
    """Pool sizes that overrule the config's. Every method blocks on Ray's head."""

    def __init__(self) -> None:
        self._store = ClusterStore(Section.SUPERVISOR)
        self._shared = ClusterStore(Section.SHARED)
        self._foreign_keys: set[str] = set()  # Other programs' keys in the shared section.
        self._read_keys: set[str] = set()  # The records that the last `read` kept.

    def put(self, pools: Mapping[PoolId, Pool], sizes: Mapping[str, Size]) -> None:
        """Pins all of these sizes, or raises ValueError and pins none."""
        named = {str(pool_id): pool for pool_id, pool in sorted(pools.items())}
        for name in sizes:
            if name not in named:
                raise ValueError(f"there is no pool {name[:40]!r}; there are {', '.join(named)}")
        for name, size in sizes.items():
            if cause := named[name].size_error(size):
                raise ValueError(f"cannot scale {name}: {cause}")
        self._add({name: {"size": sizes[name], "over": _over(named[name])} for name in sizes})

    def read(self, pools: Mapping[PoolId, Pool]) -> dict[PoolId, Size]:
        """Returns the pins in force. Deletes those that were overruled, and those of pools that
        have gone or whose size in the config has changed."""
        self._migrate()
        configured = {str(pool_id): _over(pool) for pool_id, pool in pools.items()}
        records = {key: json.loads(self._store[key]) for key in sorted(self._keys())}
        latest = {name: key for key, record in records.items() for name in record}
        pins: dict[str, Any] = {}
        self._read_keys.clear()
        for key, record in records.items():  # Oldest first, so that a crash revives no pin.
            kept = {
                name: pin
                for name, pin in record.items()
                if latest[name] == key and pin["over"] == configured.get(name)
            }
            if not kept:
                del self._store[key]
                continue
            if kept != record:
                self._store[key] = json.dumps(kept).encode()
            self._read_keys.add(key)
            pins |= kept
        return {pool_id: pins[str(pool_id)]["size"] for pool_id in pools if str(pool_id) in pins}

    def have_changed(self) -> bool:
        """Whether a record was added since the last `read`."""
        return self._keys() != self._read_keys

    def clear(self) -> None:
        self.read({})

    def _keys(self) -> set[str]:
        return {key for key in self._store if key.startswith(PREFIX)}

    def _add(self, record: Mapping[str, Any]) -> None:
        """The random suffix keeps apart the records of two gateways that write at once."""
        serials = (int(key.removeprefix(PREFIX).partition("-")[0]) for key in self._keys())
        key = f"{PREFIX}{max(serials, default=0) + 1:012}-{secrets.token_hex(4)}"
        self._store[key] = json.dumps(record).encode()

    def _migrate(self) -> None:
        """Moves pins of earlier formats into records. The first format was version 1's without
        a prefix, in the section that other programs use too."""
        for name in set(self._shared) - self._foreign_keys:
            value = self._shared.get(name, b"")
            if _is_pin(value):
                self._store[VERSION_1_PREFIX + name] = value
                del self._shared[name]
            else:
                self._foreign_keys.add(name)
        for name, value in self._store.under(VERSION_1_PREFIX).items():
            self._add({name: json.loads(value)})
            del self._store[VERSION_1_PREFIX + name]


def _over(pool: Pool) -> dict[str, Any]:
    return pool.model_dump(include=SIZE_KEYS)


def _is_pin(value: bytes) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        pin = json.loads(value)
        return set(pin) == {"size", "over"} and set(pin["over"]) == SIZE_KEYS
    return False
