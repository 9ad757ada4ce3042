"""Stand-ins for transformers' linear modules and experts, which compute on our kernels."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from triptych.runners.backends.interface import Kernels, Projection

# More rows than these go through a module in pieces.
CPU_ROWS = 512
GPU_ROWS = 4096


class LinearFactory:
    """Makes KernelLinear modules that share their buffers, and so belong to one thread."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        rows = CPU_ROWS if kernels.device.type == "cpu" else GPU_ROWS
        self._buffer = functools.cache(lambda name, width: kernels.buffer(rows, width))

    def __call__(self, projection: Projection) -> "KernelLinear":
        outputs, inputs = projection.weight.shape
        return KernelLinear(
            self.kernels, projection, self._buffer("in", inputs), self._buffer("out", outputs)
        )


class KernelLinear(nn.Module):
    def __init__(self, kernels: Kernels, projection: Projection, x: Tensor, out: Tensor) -> None:
        super().__init__()
        self.packed = kernels.pack(projection)
        self._x = x
        self._out = out
        self._program = kernels.program()
        self._program.linear(x, self.packed, out)
        self.weight = x[:0]  # Some models look here for a type or a device.

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        most = self._x.shape[0]
        y = (
            self._piece(flat)
            if flat.shape[0] <= most
            else torch.cat(list(map(self._piece, torch.split(flat, most))))
        )
        return y.view(*x.shape[:-1], self._out.shape[1])

    def _piece(self, x: Tensor) -> Tensor:
        if rows := x.shape[0]:
            self._x[:rows] = x
            self._program.run(rows)
        return self._out[:rows].clone()


class KernelExperts(nn.Module):
    """Each expert's two projections, with the `gate` that goes between them."""

    def __init__(
        self, experts: Sequence[tuple[KernelLinear, KernelLinear]], gate: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self._experts = experts
        self._gate = gate

    def _expert(self, index: int, x: Tensor) -> Tensor:
        up, down = self._experts[index]
        return down.forward(self._gate(up.forward(x)))

    def forward(
        self, x: Tensor, chosen: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """Llama 4 gives only `x`: a copy of the rows for each expert, zero where not chosen."""
        out = torch.zeros_like(x)
        if chosen is None or weights is None:
            shape = len(self._experts), -1, x.shape[-1]
            for index, (own, results) in enumerate(
                zip(x.view(shape), out.view(shape), strict=True)
            ):
                rows = own.any(1)
                results[rows] = self._expert(index, own[rows])
            return out
        for index in sorted(set(chosen.flatten().tolist())):
            rows, places = torch.where(chosen == index)
            out[rows] += (self._expert(index, x[rows]) * weights[rows, places, None]).to(out.dtype)
        return out
