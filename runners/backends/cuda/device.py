"""All that the GPU runners ask of CUDA."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from triptych.runners.interface.errors import SetupError


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks the host until the work before it is done."""

    def wait(self) -> None:
        """Makes later work on the current stream wait for that."""


class Gpu:
    """Computation is on the default stream, and copies that may overlap it are on another."""

    def __init__(self, index: int = 0, share: float = 1.0) -> None:
        """`share` is the part of its memory that this replica may fill."""
        if index >= (count := gpu_count()):
            cause = f"sees {count}" if torch.version.cuda else "was built without CUDA"
            raise SetupError(f"a gpu pool needs GPU {index}, but torch {cause} on this node")
        self.device, self._share = torch.device("cuda", index), share
        torch.cuda.set_device(self.device)
        self.name = torch.cuda.get_device_name(self.device)
        if torch.cuda.get_device_capability(self.device) < (8, 0):
            raise SetupError(f"the {self.name} is too old: compute capability 8.0 is needed")
        self._copies = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._held_by_others = torch.cuda.memory_reserved(self.device)  # Replicas in this process.

    def pinned(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """torch keeps such memory from reuse until the copies that involve it are done."""
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def event(self) -> Event:
        """For the work so far. Waiting for it puts the thread to sleep, rather than spin a core."""
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))
        return event

    @contextlib.contextmanager
    def copy_stream(self) -> Iterator[None]:
        """Work in this block does not queue behind the computation."""
        with torch.cuda.stream(self._copies):
            yield

    def copy_in(self, pinned: Tensor) -> tuple[Tensor, Event]:
        """Until the event, `pinned` is being read and the result is not yet whole."""
        with self.copy_stream():
            copy, event = pinned.to(self.device, non_blocking=True), self.event()
        copy.record_stream(torch.cuda.current_stream(self.device))
        return copy, event

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Runs the work once, which compiles its kernels, and returns a replay of it."""
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def free_memory_during(self, work: Callable[[], None]) -> int:
        """The bytes of this replica's share that stay free while the work runs."""
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        needed = torch.cuda.max_memory_reserved(self.device) - before
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return min(free, int(total * self._share) - before + self._held_by_others) - needed


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def open_gpu(index: int = 0, share: float = 1.0) -> Gpu:
    return Gpu(index, share)
