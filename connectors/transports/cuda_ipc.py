"""CUDA IPC: a replica maps the memory of another GPU of its host, and copies from it directly."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgpack

from triptych.connectors.transports.interface import Memory, Region
from triptych.protos.internal.transport_pb2 import MemoryOffer

if TYPE_CHECKING:
    from torch import Tensor


def _host_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def share(tensor: Tensor) -> list[Any]:
    """A handle to a tensor's storage, as torch.multiprocessing would send it."""
    storage: Any = tensor.untyped_storage()
    return list(storage._share_cuda_()[1:])  # The first field is the device's index here.


def open_shared(handle: list[Any], like: Tensor) -> Tensor:
    """The shared storage as bytes, mapped on the device of `like`."""
    import torch

    storage: Any = torch.UntypedStorage
    return like.new_empty(0).set_(storage._new_shared_cuda(like.device.index, *handle))


def copy_regions(source: Tensor, target: Tensor, regions: Sequence[Region]) -> None:
    """Copies on a stream of its own, so that it neither waits for steps nor holds them up."""
    import torch

    stream = torch.Stream(target.device)
    with stream:
        try:
            for start, to, size in regions:
                target[to : to + size].copy_(source[start : start + size], non_blocking=True)
        finally:
            stream.synchronize()


class CudaIpcTransport:
    name = "cuda-ipc"

    def export(self, memory: Memory) -> bytes | None:
        if (tensor := memory.device) is None:
            return None
        return bytes(msgpack.packb([_host_id(), tensor.storage_offset(), share(tensor)]))

    def connect(self, offer: MemoryOffer, target: Memory) -> CudaIpcConnection | None:
        host, offset, handle = msgpack.unpackb(offer.descriptors[self.name])
        if target.device is None or host != _host_id():
            return None
        return CudaIpcConnection(open_shared(handle, target.device)[offset:], target.device)

    def close(self) -> None:
        """Exported memory ends with its process."""


class CudaIpcConnection:
    def __init__(self, source: Tensor, target: Tensor) -> None:
        self._source, self._target = source, target

    def read(self, regions: Sequence[Region]) -> None:
        copy_regions(self._source, self._target, regions)

    def abort(self) -> None:
        """A copy depends on no other process, so it ends soon by itself."""

    def close(self) -> None:
        del self._source  # This unmaps it, so that a dead replica's GPU memory comes free.
