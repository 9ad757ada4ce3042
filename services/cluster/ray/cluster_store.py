"""Bytes by name in Ray's key-value store, where they outlive our processes."""

from collections.abc import Iterator, MutableMapping

import ray
from ray.experimental import internal_kv


class ClusterStore(MutableMapping[str, bytes]):
    """What a cluster's gateways share, such as adapters. Every method blocks on Ray's head."""

    def __init__(self) -> None:
        # A running cluster has its data under this name, so the name must not change.
        self._namespace = f"{ray.get_runtime_context().namespace}/shelf".encode()

    def __getitem__(self, key: str) -> bytes:
        if (value := internal_kv._internal_kv_get(key, namespace=self._namespace)) is None:
            raise KeyError(key)
        return bytes(value)

    def __setitem__(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def __delitem__(self, key: str) -> None:
        if not internal_kv._internal_kv_del(key, namespace=self._namespace):
            raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        keys = internal_kv._internal_kv_list("", namespace=self._namespace)
        return (key.decode() for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)
