"""The sizes that `triptych scale` chose. Ray's key-value store keeps them beyond our processes."""

import contextlib
import json
import secrets
from collections.abc import Mapping

from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.release import SIZE_KEYS
from triptych.services.config.topology import Pool, Size

# Then comes the pool's name. The value is JSON: `size`, and in `over` the config's keys of size.
PREFIX = "pin-1/"


class PinnedSizes:
    """Pool sizes that overrule the config's. Every method blocks on Ray's head."""

    def __init__(self) -> None:
        self._store, self._shared = ClusterStore(Section.SUPERVISOR), ClusterStore(Section.SHARED)
        self._foreign_keys: set[str] = set()

    def put(self, pools: Mapping[str, Pool], name: str, size: Size) -> None:
        if name not in pools:
            raise ValueError(f"there is no pool {name[:40]!r}; there are {', '.join(pools)}")
        if cause := pools[name].size_error(size):
            raise ValueError(f"cannot scale {name}: {cause}")
        pin = {"size": size, "over": pools[name].model_dump(include=SIZE_KEYS)}
        self._store[PREFIX + name] = json.dumps(pin).encode()

    def read(self, pools: Mapping[str, Pool]) -> dict[str, Size]:
        """Forgets the pins of pools that have gone, or whose size in the config has changed."""
        self._move_bare_pins()
        pins = {}
        for name, value in self._store.under(PREFIX).items():
            pin = json.loads(value)
            if name in pools and pin["over"] == pools[name].model_dump(include=SIZE_KEYS):
                pins[name] = pin["size"]
            else:
                self._store.pop(PREFIX + name, None)
        return pins

    def _move_bare_pins(self) -> None:
        """Takes over the pins of 0.1.0, whose gateways can still write one during an upgrade."""
        for key in set(self._shared) - self._foreign_keys:
            if _is_pin(value := self._shared.get(key, b"")):
                self._store[PREFIX + key] = value
                self._shared.pop(key, None)
            else:
                self._foreign_keys.add(key)

    def clear(self) -> None:
        self.read({})


def _is_pin(value: bytes) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        pin = json.loads(value)
        return set(pin) == {"size", "over"} and set(pin["over"]) == SIZE_KEYS
    return False


def cluster_token() -> str:
    """The token that replicas show each other. Ray keeps it, so every supervisor gives the same."""
    fresh = secrets.token_hex(32).encode()
    return ClusterStore(Section.SECRETS).setdefault("token", fresh).decode()
