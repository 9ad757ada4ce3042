"""What the device can do at best, and the least that each workload asks of it."""

import time

import torch

WINDOW_PATCHES, MERGED_PATCHES = 64, 4  # In a Qwen2.5-VL tower's window, and in one token.
PATCH_VALUES = 3 * 2 * 14 * 14
VALUE_BYTES = 2


def best_seconds(work, repeats):
    """Returns the fastest of so many runs, after one that warms up."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def bytes_per_second(scale, device):
    """The rate of reading a block as large as the weights."""
    block = torch.ones(step_bytes(scale, 0, 0) // 4, device=device)
    return block.nbytes / best_seconds(lambda: block.sum().item(), scale.repeats)


def flops_per_second(scale, device, products=50):
    """The rate of large matrix products, for long enough that the clock has settled."""
    side = scale.product_side
    a, b = torch.randn(2, side, side, device=device, dtype=getattr(torch, scale.precision))

    def multiply():
        for _ in range(products):
            result = a @ b.T
        result[0, 0].item()

    return products * 2 * side**3 / best_seconds(multiply, scale.repeats)


def _kv_width(scale):
    return 2 * scale.decoder["num_key_value_heads"] * scale.head_dim


def _layer_weights(scale):
    """Those of all the decoder's layers."""
    hidden, inner = scale.decoder["hidden_size"], scale.decoder["intermediate_size"]
    return scale.decoder["num_hidden_layers"] * hidden * (2 * hidden + _kv_width(scale) + 3 * inner)


def step_bytes(scale, streams, context):
    """A decode step reads the layers, the LM head and every stream's KV once."""
    head = scale.decoder["vocab_size"] * scale.decoder["hidden_size"]
    kv = streams * context * scale.decoder["num_hidden_layers"] * _kv_width(scale)
    return VALUE_BYTES * (_layer_weights(scale) + head + kv)


def prefill_flops(scale, tokens):
    """Causal attention counts as half of a full one."""
    attention = 2 * tokens**2 * scale.decoder["hidden_size"] * scale.decoder["num_hidden_layers"]
    return 2 * tokens * _layer_weights(scale) + attention


def tower_flops(scale, tokens):
    patches, hidden, depth = (
        tokens * MERGED_PATCHES,
        *map(scale.tower.get, ("hidden_size", "depth")),
    )
    full, merged = len(scale.tower["fullatt_block_indexes"]), hidden * MERGED_PATCHES
    weights = hidden * (PATCH_VALUES + depth * (4 * hidden + 3 * scale.tower["intermediate_size"]))
    keys = full * patches + (depth - full) * min(patches, WINDOW_PATCHES)
    merger = merged * (merged + scale.decoder["hidden_size"])
    return 2 * patches * weights + 4 * patches * keys * hidden + 2 * tokens * merger
