"""Attention on a GPU: shares a step's rows among the libraries' kernels and our own."""

import math
from functools import cached_property

import torch
import triton
from torch import Tensor

from triptych.runners.backends.cuda import flash_attention, flashinfer_decode
from triptych.runners.backends.cuda.choices import Kernel, KernelChoices
from triptych.runners.backends.cuda.device_batch import DeviceBatch
from triptych.runners.backends.cuda.launches import block_size
from triptych.runners.backends.cuda.triton_kernels import attention as triton_kernels
from triptych.runners.backends.interface import Attention, Kernels

LOG2_E = math.log2(math.e)
SPLITS_PER_PROCESSOR = 4  # Splitting adds at most so many programs for each of the GPU's SMs.
MIN_SPLIT_KEYS = 256  # A shorter split would save less than its merging costs.
# These bound a program's queries and each step's keys, so that all fit in shared memory.
QUERY_BYTES = 32 << 10
KEY_BYTES = 16 << 10


def rope_and_cache_kv(qkv: Tensor, op: Attention, batch: DeviceBatch) -> None:
    heads = op.heads
    rotation = op.rotation
    stored = op.heads.kv * op.stores
    if not stored and not op.query_norm and rotation is None:
        return
    norms = (op.query_norm, op.key_norm, op.value_norm)
    block = block_size(heads.dim)
    band = max(1, 1024 // block)
    triton_kernels.rope_and_cache_kv[len(qkv), triton.cdiv(heads.queries + stored, band)](
        qkv, op.pages, batch.positions, batch.table_starts, batch.tables, rotation,
        *(norm and norm.gain for norm in norms),
        next((norm.epsilon for norm in norms if norm), 1.0), *op.pages.stride()[:2],
        HEADS=heads.queries, STORED=stored, DIM=heads.dim, PADDED=op.pages.shape[-1],
        ROTARY=0 if rotation is None else rotation.shape[1], BAND=band, BLOCK=block,
    )  # fmt: skip


class KeySplits:
    """Cuts each tile's keys into splits of about one length, so that long contexts get many.

    A tile is a first row and a count of rows, all of one sequence. Tile t has the splits from
    `ends[t - 1]` up to `ends[t]`, and `owners` has each split's tile. There are at most `extra`
    more splits than tiles, and those left over have the owner len(tiles). So the grid is fixed, and
    the lengths are read only on the device, as a graph needs.

    A tile with several splits keeps their results from the slot 2 * (ends[t - 1] - t) on. Since it
    has at most twice as many as it adds, 2 * `extra` slots hold all.
    """

    def __init__(self, tiles: Tensor, batch: DeviceBatch, extra: int) -> None:
        first, count = tiles.unbind(1)
        last_visible = batch.visible.index_select(0, first + count - 1)
        keys = last_visible - batch.skipped.index_select(0, first)
        length = (keys.sum() // extra + 1).clamp_(min=MIN_SPLIT_KEYS)
        self.ends = ((keys - 1).clamp_(min=0) // length + 1).cumsum(0, dtype=torch.int32)
        numbers = torch.arange(len(tiles) + extra, dtype=torch.int32, device=tiles.device)
        self.owners = torch.searchsorted(self.ends, numbers, right=True, out_int32=True)
        self.tiles = tiles
        self.extra = extra


class AttentionPlan:
    """Which kernel takes each row of a step. Layers with the same batch and heads share one.

    A step calls `prepare` on the host, and then queues `begin` once and `attend` for each layer.
    """

    def __init__(
        self, op: Attention, batch: DeviceBatch, kernels: Kernels, choices: KernelChoices
    ) -> None:
        self._host = op.batch
        self._batch = batch
        self._kernels = kernels
        heads = op.heads
        self._group = heads.queries // heads.kv
        self._block = block_size(heads.dim)
        self._head_bytes = self._block * kernels.dtype.itemsize
        self._max_tile_rows = max(1, min(64, QUERY_BYTES // self._head_bytes) // self._group)
        self._extra = max(1, SPLITS_PER_PROCESSOR * choices.gpu.processors // heads.kv)
        choices.use(Kernel.PAGED_ATTENTION, heads)
        self._has_flash = flash_attention.supports(op) and choices.use(
            Kernel.FLASH_ATTENTION, heads
        )
        self._choices = choices
        self._op = op
        self._flash_calls: list[flash_attention.VarlenCall] = []
        self._tiles: Tensor | None = None  # Those for our own kernel.
        self._tile_rows = 1
        self._uses_flashinfer = False

    @cached_property
    def _flashinfer(self) -> flashinfer_decode.FlashInferDecode | None:
        """Only graphs use it, so a tower never has it compiled."""
        op = self._op
        choices = self._choices
        if flashinfer_decode.supports(op) and choices.use(Kernel.FLASHINFER, op.heads):
            return flashinfer_decode.FlashInferDecode(op, self._batch, choices.gpu)
        return None

    def prepare(self, rows: int, graph_size: int) -> bool:
        """Follows the batch's upload. Returns whether FlashInfer is used, which changes a graph."""
        batch = self._batch
        flashinfer = self._flashinfer if graph_size else None
        self._flash_calls = []
        self._tiles = None
        self._tile_rows = 1
        self._uses_flashinfer = bool(flashinfer and flashinfer.plan(rows, graph_size))
        if not batch.decode_only:
            self._share_rows([span for span, _ in self._host.sequences if span.stop <= rows])
        elif not self._uses_flashinfer:
            self._tiles = batch.runs[: 2 * batch.run_count].view(-1, 2)
        return self._uses_flashinfer

    def _share_rows(self, spans: list[slice]) -> None:
        if self._has_flash:
            self._flash_calls, spans = flash_attention.plan(self._host, spans, self._kernels)
        if any(span.stop - span.start > 1 for span in spans):
            self._tile_rows = self._max_tile_rows
        step = self._tile_rows
        if tiles := [
            (a, min(step, s.stop - a)) for s in spans for a in range(s.start, s.stop, step)
        ]:
            self._tiles = self._kernels.upload(torch.tensor(tiles, dtype=torch.int32))

    def begin(self, _rows: int) -> None:
        if self._uses_flashinfer and self._flashinfer:
            self._flashinfer.join_tables()
        if self._tiles is not None:
            self._splits = KeySplits(self._tiles, self._batch, self._extra)

    def attend(self, qkv: Tensor, op: Attention, out: Tensor) -> None:
        heads, results = (x.view(len(x), -1, op.heads.dim) for x in (qkv, out))
        if self._uses_flashinfer and self._flashinfer:
            self._flashinfer.attend(heads[:, : op.heads.queries], op, results)
        for call in self._flash_calls:
            call.attend(heads, op, results)
        if self._tiles is not None:
            self._attend_tiles(qkv, op, out)

    def _attend_tiles(self, qkv: Tensor, op: Attention, out: Tensor) -> None:
        heads = op.heads
        batch = self._batch
        splits = self._splits
        block = self._block
        queries = block_size(self._group * self._tile_rows)
        partial_shape = 2 * splits.extra, heads.kv, queries, block + 4  # Rows stay aligned.
        partials = qkv.new_empty(partial_shape, dtype=torch.float32)
        sizes = {"HEADS": heads.queries, "GROUP": self._group, "DIM": heads.dim}
        sizes |= {"QUERIES": queries, "BLOCK": block}
        triton_kernels.paged_attention[len(splits.owners), heads.kv](
            qkv, out, partials, op.pages, splits.tiles, splits.owners, splits.ends,
            len(splits.tiles), batch.table_starts, batch.visible, batch.skipped, batch.tables,
            op.sinks, LOG2_E / math.sqrt(heads.dim), *op.pages.stride()[:2],
            WIDTH=op.width, PADDED=op.pages.shape[-1], SOFTCAP=op.softcap * LOG2_E,
            KEYS=min(64, max(16, KEY_BYTES // self._head_bytes)),
            num_warps=8 if queries * block > 8192 else 4,
            num_stages=2 if 16 * self._head_bytes <= KEY_BYTES else 1, **sizes,
        )  # fmt: skip
        triton_kernels.merge_attention_splits[len(splits.tiles), heads.queries](
            partials, out, splits.tiles, splits.ends, BAND=16, **sizes
        )
