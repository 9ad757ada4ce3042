"""The sizes that `triptych scale` chose. Ray's key-value store keeps them beyond our processes."""

import json
import secrets
from collections.abc import Mapping

import ray
from ray.experimental import internal_kv

from triptych.services.cluster.release import SIZE_KEYS
from triptych.services.config.topology import Pool, Size


class PinnedSizes:
    """Pool sizes that overrule the config's. Every method blocks on Ray's head."""

    def __init__(self) -> None:
        self._namespace = ray.get_runtime_context().namespace.encode()

    def put(self, pools: Mapping[str, Pool], name: str, size: Size) -> None:
        if name not in pools:
            raise ValueError(f"there is no pool {name[:40]!r}; there are {', '.join(pools)}")
        if cause := pools[name].size_error(size):
            raise ValueError(f"cannot scale {name}: {cause}")
        pin = {"size": size, "over": pools[name].model_dump(include=SIZE_KEYS)}
        internal_kv._internal_kv_put(name, json.dumps(pin), namespace=self._namespace)

    def read(self, pools: Mapping[str, Pool]) -> dict[str, Size]:
        """Forgets the pins of pools that have gone, or whose size in the config has changed."""
        pins = {}
        for key in internal_kv._internal_kv_list("", namespace=self._namespace):
            name, value = key.decode(), internal_kv._internal_kv_get(key, namespace=self._namespace)
            pin = json.loads(value or "{}")
            if name in pools and pin.get("over") == pools[name].model_dump(include=SIZE_KEYS):
                pins[name] = pin["size"]
            else:
                internal_kv._internal_kv_del(key, namespace=self._namespace)
        return pins

    def clear(self) -> None:
        self.read({})


def cluster_token() -> str:
    """The token that replicas show each other. Ray keeps it, so every supervisor gives the same."""
    namespace = f"{ray.get_runtime_context().namespace}/secrets".encode()
    internal_kv._internal_kv_put("token", secrets.token_hex(32), False, namespace=namespace)
    return str(internal_kv._internal_kv_get("token", namespace=namespace).decode())
