"""Staging memory on a GPU, through which an embedding goes from one device to another."""

import math

import torch
from torch import Tensor

from triptych.connectors.transports.arena import PAGE_BYTES
from triptych.connectors.transports.cuda_ipc import beside_steps
from triptych.connectors.transports.heap import Heap, Span
from triptych.connectors.transports.interface import Bytes, Memory
from triptych.connectors.transports.selection import Transports

DEVICE_HEAP_BYTES = 256 << 20  # Three 1080p pictures of an 8B model. More go through the host.


class DeviceMemory(Memory):
    device: Tensor

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.device = torch.empty(size, dtype=torch.uint8, device=device)

    def read(self, offset: int, size: int) -> Bytes:
        with beside_steps(self.device):
            return self.device[offset : offset + size].cpu().numpy()

    def write(self, offset: int, data: Bytes) -> None:
        source = torch.from_numpy(data if data.flags.writeable else data.copy())
        with beside_steps(self.device):
            self.device[offset : offset + len(data)].copy_(source)


class DeviceHeap(Heap):
    memory: DeviceMemory

    def __init__(self, device: torch.device, transports: Transports) -> None:
        super().__init__(DeviceMemory(DEVICE_HEAP_BYTES, device), transports)

    def put(self, span: Span, tensor: Tensor) -> None:
        with beside_steps(tensor):
            self._view(span, tensor.dtype, tensor.shape).copy_(tensor)

    def take(self, span: Span, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """Copies a span on the steps' own stream, to which the new tensor's memory belongs."""
        tensor = self._view(span, dtype, shape).clone()
        if not tensor.is_cpu:
            torch.accelerator.current_stream(tensor.device).synchronize()
        return tensor

    def _view(self, span: Span, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        values = self.memory.device[span.pages.start * PAGE_BYTES :].view(dtype)
        return values[: math.prod(shape)].view(shape)
