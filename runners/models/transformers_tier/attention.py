"""Our paged attention, as transformers' AttentionInterface calls it.

A step's rows go through the model as one sequence. Layers are told apart by the order of their
calls, and a first pass with a Survey finds what each one is like.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from triptych.runners.backends.interface import Attention, Heads
from triptych.runners.interface.request import AttentionWindow
from triptych.runners.layers.attention import KvLayer
from triptych.runners.layers.workspace import Workspace

IMPLEMENTATION = "triptych"
# Arguments of an attention function that hold a tensor, but that we either apply or need not.
KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")


class Pass(Protocol):
    """Answers the model's calls during one forward pass. Tensors are [1, heads, rows, head_dim]."""

    def mask(self, arguments: dict[str, Any]) -> object: ...

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """Returns [1, rows, heads, the values' head_dim]."""


_current: ContextVar[Pass] = ContextVar("pass")


@contextlib.contextmanager
def answering(calls: Pass) -> Iterator[None]:
    token = _current.set(calls)
    try:
        yield
    finally:
        _current.reset(token)


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(module, q, k, v, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **arguments: _current.get().mask(arguments))


class PagedLayer(KvLayer):
    """One attention layer, recorded as a program of its own."""

    def __init__(
        self, module: Any, heads: Heads, window: AttentionWindow | None, options: dict[str, Any]
    ) -> None:
        self.heads = self.all_heads = heads
        self.window = window
        self.windowed = window is not None
        self._softcap = options.get("softcap") or 0.0
        sinks = options.get("s_aux")
        self._sinks = None if sinks is None else sinks.detach().float()
        # Llama 4 scales some layers' queries by position, which it would take from the rows' order.
        self._temperature: tuple[float, float] | None = None
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            self._temperature = (module.floor_scale, module.attn_scale)
            module.attn_temperature_tuning = False

    def record(self, workspace: Workspace) -> None:
        heads = self.heads
        paged = workspace.caches.paged(self.windowed, self.index)
        attention = Attention(heads, *paged, softcap=self._softcap, sinks=self._sinks)
        qkv = workspace.buffer("qkv", attention.width)
        out = workspace.buffer("attended", heads.queries * heads.dim)
        self._program = workspace.kernels.program()
        self._program.attention(qkv, attention, out)
        self._qkv, self._out = (x.view(len(x), -1, heads.dim) for x in (qkv, out))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scaling: float | None, positions: Tensor
    ) -> Tensor:
        rows = q.shape[2]
        dim = self.heads.dim
        value_dim = v.shape[3]
        if self._temperature:
            length, slope = self._temperature
            q = (q * (((positions[:, None] + 1) // length).log1p() * slope + 1)).to(q.dtype)
        if scaling and abs(scaling * dim**0.5 - 1) > 1e-6:
            q = q * (scaling * dim**0.5)
        if value_dim < dim:
            v = functional.pad(v, (0, dim - value_dim))
        self._qkv[:rows] = torch.cat([q, k, v], 1)[0].transpose(0, 1)
        self._program.run(rows)
        return self._out[None, :rows, :, :value_dim].clone()


@dataclass(frozen=True)
class _Mask:
    window: AttentionWindow | None


class Survey:
    """A Pass that computes nothing, and notes each layer. Raises ValueError at one that we lack."""

    def __init__(self) -> None:
        self.layers: list[PagedLayer] = []

    def mask(self, arguments: dict[str, Any]) -> object:
        def sees(query: int, key: int) -> bool:
            indices = torch.tensor([0, 0, query, key], device=arguments.get("device"))
            return bool(arguments["mask_function"](*indices))

        if arguments.get("use_vmap") or sees(0, 1):
            raise ValueError("its attention mask is not causal")
        if not (local_size := arguments.get("local_size")):
            return _Mask(None)
        return _Mask(AttentionWindow(local_size, chunked=not sees(local_size, local_size - 1)))

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        for name in sorted(tensors.difference(KNOWN_TENSORS)):
            raise ValueError(f"its attention takes {name}")
        if not isinstance(mask, _Mask):
            raise ValueError("it makes an attention mask of its own")
        if k.shape[2] != q.shape[2] or v.shape[1] != k.shape[1] or v.shape[3] > k.shape[3]:
            raise ValueError(
                f"its attention has keys of {tuple(k.shape)} and values of {tuple(v.shape)}"
            )
        self.layers.append(
            PagedLayer(module, Heads(q.shape[1], k.shape[1], q.shape[3]), mask.window, options)
        )
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])


class PagedPass:
    """A Pass over a step's rows, which are at these positions in their sequences."""

    def __init__(self, layers: list[PagedLayer], positions: Tensor) -> None:
        self._layers = iter(layers)
        self._positions = positions

    def mask(self, arguments: dict[str, Any]) -> None:
        return None

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        return next(self._layers).attend(q, k, v, options.get("scaling"), self._positions)
