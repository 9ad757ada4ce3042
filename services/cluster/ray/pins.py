"""The sizes that `triptych scale` chose. Ray's key-value store keeps them beyond our processes."""

import contextlib
import json
import secrets
import time
from collections.abc import Mapping

from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.config.topology import SIZE_KEYS, Pool, Size

# Then comes the pool's name. The value is JSON: `size`, and in `over` the config's keys of size.
PREFIX = "pin-1/"
# The time for a `put` to end. Half of one would start a replica where a switch of roles would do.
PUT_SECONDS = 0.05


class PinnedSizes:
    """Pool sizes that overrule the config's. Every method blocks on Ray's head."""

    def __init__(self) -> None:
        self._store, self._shared = ClusterStore(Section.SUPERVISOR), ClusterStore(Section.SHARED)
        self._foreign_keys: set[str] = set()
        self._last_read: dict[str, bytes] = {}

    def put(self, pools: Mapping[str, Pool], sizes: Mapping[str, Size]) -> None:
        """Pins all of these sizes, or raises ValueError and pins none."""
        for name in sizes:
            if name not in pools:
                raise ValueError(f"there is no pool {name[:40]!r}; there are {', '.join(pools)}")
        for name, size in sizes.items():
            if cause := pools[name].size_error(size):
                raise ValueError(f"cannot scale {name}: {cause}")
        for name, size in sizes.items():
            pin = {"size": size, "over": pools[name].model_dump(include=SIZE_KEYS)}
            self._store[PREFIX + name] = json.dumps(pin).encode()

    def read(self, pools: Mapping[str, Pool]) -> dict[str, Size]:
        """Forgets the pins of pools that have gone, or whose size in the config has changed."""
        if self.have_changed():
            time.sleep(PUT_SECONDS)
        self._move_bare_pins()
        pins, self._last_read = {}, self._store.under(PREFIX)
        for name, value in self._last_read.items():
            pin = json.loads(value)
            if name in pools and pin["over"] == pools[name].model_dump(include=SIZE_KEYS):
                pins[name] = pin["size"]
            else:
                self._store.pop(PREFIX + name, None)
        return pins

    def have_changed(self) -> bool:
        """Since the last `read`."""
        return self._store.under(PREFIX) != self._last_read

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
