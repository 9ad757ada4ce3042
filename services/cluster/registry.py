"""Where replicas publish their addresses: Ray's own key-value store.

It lives as long as the Ray cluster does, and costs no process of ours. It only lists addresses:
gateways ask the replicas themselves for state and load.
"""

import json
import time

from ray.experimental import internal_kv

from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.topology import Directory, Role

NAMESPACE = b"triptych"
BEAT_SECONDS = 2.0
# A replica whose beat has not changed for this long, by the reader's own clock, is gone.
STALE_SECONDS = 15.0


class Registry:
    """Every method blocks on Ray's head."""

    def __init__(self, cluster_id: str) -> None:
        self._prefix = f"{cluster_id}/"
        self._seen: dict[bytes, tuple[bytes, float]] = {}

    def _put(self, key: str, value: str) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value, namespace=NAMESPACE)

    def beat(self, replica: ReplicaStatus) -> None:
        value = json.dumps([replica.address, time.time()])
        self._put(f"replicas/{replica.role}/{replica.id}", value)

    def leave(self, replica: ReplicaStatus) -> None:
        self.clear(f"replicas/{replica.role}/{replica.id}")

    def clear(self, prefix: str = "") -> None:
        internal_kv._internal_kv_del(self._prefix + prefix, del_by_prefix=True, namespace=NAMESPACE)

    def refresh(self, directory: Directory, reader: ReplicaStatus) -> None:
        """Only gateways read every role, so the load on the head grows with the replicas."""
        folder = f"{self._prefix}replicas/"
        wanted = folder if reader.role == Role.GATEWAY else f"{folder}{Role.STORE}/"
        seen, fresh, now = {}, Directory(), time.monotonic()
        for key in sorted(internal_kv._internal_kv_list(wanted, namespace=NAMESPACE)):
            value = internal_kv._internal_kv_get(key, namespace=NAMESPACE)
            role, id_ = key.decode().removeprefix(folder).split("/")
            if value is None or id_ == reader.id:
                continue
            before, changed = self._seen.get(key, (None, now))
            seen[key] = value, (changed if value == before else now)
            if now - seen[key][1] > STALE_SECONDS:
                # One that was only slow writes its entry again with its next beat.
                internal_kv._internal_kv_del(key, namespace=NAMESPACE)
            else:
                (fresh.stores if role == Role.STORE else fresh.peers).append(json.loads(value)[0])
        self._seen, directory.peers, directory.stores = seen, fresh.peers, fresh.stores

    def report_failure(self, cause: str) -> None:
        """Lets the launcher show one line in place of Ray Serve's traceback."""
        self._put("failure", cause)

    def failure(self) -> str | None:
        cause = internal_kv._internal_kv_get(self._prefix + "failure", namespace=NAMESPACE)
        return str(cause.decode()) if cause else None
