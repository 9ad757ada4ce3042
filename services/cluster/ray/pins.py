"""The sizes that `triptych scale` chose. Ray's key-value store keeps them beyond our processes."""

import json
import secrets
from collections.abc import Mapping

from ray.experimental import internal_kv

from triptych.services.cluster.release import SIZING
from triptych.services.config.topology import Pool, Size


class PinnedSizes:
    """Every method blocks on Ray's head."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace.encode()

    def put(self, pools: Mapping[str, Pool], name: str, size: Size) -> None:
        if name not in pools:
            raise ValueError(f"there is no pool {name[:40]!r}; there are {', '.join(pools)}")
        if cause := pools[name].size_error(size):
            raise ValueError(f"cannot scale {name}: {cause}")
        pin = {"size": size, "over": pools[name].model_dump(include=SIZING)}
        internal_kv._internal_kv_put(name, json.dumps(pin), namespace=self._namespace)

    def read(self, pools: Mapping[str, Pool]) -> dict[str, Size]:
        """Forgets the pins of pools that have gone, or whose size in the config has changed."""
        pins = {}
        for key in internal_kv._internal_kv_list("", namespace=self._namespace):
            name, value = key.decode(), internal_kv._internal_kv_get(key, namespace=self._namespace)
            pin = json.loads(value or "{}")
            if name in pools and pin.get("over") == pools[name].model_dump(include=SIZING):
                pins[name] = pin["size"]
            else:
                internal_kv._internal_kv_del(key, namespace=self._namespace)
        return pins

    def cluster_token(self) -> str:
        """Made once, and kept here too, so that every supervisor gives replicas the same."""
        namespace = self._namespace + b"/secrets"
        internal_kv._internal_kv_put("token", secrets.token_hex(32), False, namespace=namespace)
        return str(internal_kv._internal_kv_get("token", namespace=namespace).decode())

    def clear(self) -> None:
        self.read({})
