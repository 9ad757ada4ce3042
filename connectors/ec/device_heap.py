"""Staging memory on a GPU, through which an embedding goes from one device to another."""

import math

import torch
from torch import Tensor

from triptych.connectors.transports.arena import PAGE_BYTES
from triptych.connectors.transports.cuda_ipc import beside_steps
from triptych.connectors.transports.heap import Heap, Span
from triptych.connectors.transports.pools import PagePool, PoolMemory
from triptych.connectors.transports.selection import Transports


class DeviceHeap(Heap):
    def __init__(self, staging: PagePool, transports: Transports) -> None:
        """`staging` is a pool of single bytes, all in one tensor."""
        assert staging.tensor is not None
        super().__init__(PoolMemory(staging, torch.uint8), transports)
        self._bytes = staging.tensor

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
        values = self._bytes[span.pages.start * PAGE_BYTES :].view(dtype)
        return values[: math.prod(shape)].view(shape)
