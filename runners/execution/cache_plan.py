"""Divides an LM replica's memory among its kinds of cache."""

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.kv_cache import (
    CrossBlocks,
    KvCacheConfig,
    KvKind,
    RecurrentPool,
    WindowPool,
)
from triptych.runners.interface.request import BLOCK_TOKENS, AttentionWindow, blocks_for
from triptych.runners.layers.decoder import CacheConfig, DecoderLayers

SNAPSHOTS_PER_SEQUENCE = 2  # Extra recurrent-state slots, which the prefix cache uses.
# Where every layer has a window, the other blocks take no memory. There are so many for each of the
# window's, since they still carry the prefix cache's hashes.
EMPTY_BLOCKS_PER_WINDOW_BLOCK = 4


def plan_cache(
    layers: DecoderLayers, free: int, sequences: int, context: int, rows: int, logit_rows: int
) -> CacheConfig:
    """Recurrent state takes up to half of the `free` bytes, and KV blocks the rest."""
    slots = window_blocks = 0
    if slot_bytes := layers.page_bytes(KvKind.RECURRENT):
        slots = min(free // 2 // slot_bytes, sequences * (1 + SNAPSHOTS_PER_SEQUENCE))
        free -= slots * slot_bytes
    if window := layers.config.window:
        window_blocks = _window_blocks(layers, window, free, sequences, context, rows)
        free -= window_blocks * layers.page_bytes(KvKind.WINDOW)
    entries = sequences * blocks_for(context)
    if block_bytes := layers.page_bytes(KvKind.FULL):
        blocks = free // block_bytes
    else:
        blocks = blocks_for(context) + EMPTY_BLOCKS_PER_WINDOW_BLOCK * window_blocks
    if not layers.specs[KvKind.CROSS]:
        blocks = min(blocks, entries)
    if blocks < 1 or (slot_bytes and not slots) or (window and not window_blocks):
        raise SetupError("there is no memory left for KV after loading the weights")
    return CacheConfig(rows, logit_rows, entries, blocks, slots, window_blocks)


def describe_cache(layers: DecoderLayers, cache: CacheConfig, step_tokens: int) -> KvCacheConfig:
    """Returns the plan as the scheduler sees it."""
    window = layers.config.window
    full_layers = len(layers.specs[KvKind.FULL])
    cross_layers = len(layers.specs[KvKind.CROSS])
    return KvCacheConfig(
        blocks=cache.blocks,
        has_full_layers=bool(full_layers),
        window=WindowPool(window, cache.window_blocks, step_tokens) if window else None,
        # A block of media has its full layers' pages dealt out to the cross-attention layers.
        cross=CrossBlocks(full_layers // cross_layers * BLOCK_TOKENS) if cross_layers else None,
        recurrent=RecurrentPool(cache.slots) if cache.slots else None,
    )


def _window_blocks(
    layers: DecoderLayers,
    window: AttentionWindow,
    free: int,
    sequences: int,
    context: int,
    rows: int,
) -> int:
    """Windowed layers get room for half as many tokens as the others, or for down to a quarter if
    that lets the others hold a whole context. They always get what one sequence needs."""
    full = layers.page_bytes(KvKind.FULL)
    windowed = layers.page_bytes(KvKind.WINDOW)
    span = _span(window, rows)
    half = free // (2 * full + windowed)
    beside_context = (free - blocks_for(context) * full) // windowed
    # Twice what all sequences can hold at once, so that as much again is left to the prefix cache.
    useful = span + 2 * sequences * min(blocks_for(context), _span(window, 1))
    wanted = min(half, max(beside_context, free // (4 * full + windowed)), useful)
    return max(wanted, min(span, free // (full + windowed)))


def _span(window: AttentionWindow, rows: int) -> int:
    """The most windowed blocks that a sequence holds during a step of so many rows."""
    return blocks_for(window.tokens + rows) + 1


def longest_sequence(cache: CacheConfig, window: AttentionWindow | None, cross_blocks: int) -> int:
    blocks = cache.blocks - cross_blocks
    if window and cache.window_blocks < _span(window, cache.rows):
        blocks = min(blocks, cache.window_blocks)
    return blocks * BLOCK_TOKENS
