"""What a model is compiled for, and the options of the SDK's NeuronConfig that say so."""

from dataclasses import dataclass
from typing import Any

import torch

from triptych.runners.backends.neuron.support import TAKES_EMBEDDINGS, TAKES_PIXELS

GLOBAL_TOP_K = 256
SMALLEST_BUCKET = 128


@dataclass(frozen=True)
class CompileShape:
    """The sizes and the type that are fixed when a model is compiled."""

    slots: int
    length: int
    degree: int
    dtype: torch.dtype

    @property
    def buckets(self) -> list[int]:
        doubling = (SMALLEST_BUCKET << step for step in range(self.length.bit_length()))
        return [*(size for size in doubling if size < self.length), self.length]

    def bucket_for(self, tokens: int) -> int:
        """Returns the width that the SDK pads a prompt to: the first with a column to spare."""
        return next(size for size in self.buckets if size > tokens)


def neuron_configs(model_type: str, shape: CompileShape) -> list[dict[str, Any]]:
    """Returns the keywords of a NeuronConfig for the LM, and for a tower compiled apart."""
    common = {
        "tp_degree": shape.degree,
        "torch_dtype": shape.dtype,
        "ctx_batch_size": 1,
        "enable_bucketing": True,
    }
    lm = common | {
        "batch_size": shape.slots,
        "tkg_batch_size": shape.slots,
        "is_continuous_batching": True,
        "seq_len": shape.length,
        "max_context_length": shape.length,
        "buckets": shape.buckets,
        "context_encoding_buckets": shape.buckets,
        "token_generation_buckets": shape.buckets,
    }
    # The two multimodal classes return tokens or logits, never both, so the host samples for them.
    if model_type == TAKES_PIXELS:
        # This class compiles for pages of 1,024 MB, and only this option tells the runtime so.
        return [lm | {"scratchpad_page_size": 1024}]
    if model_type == TAKES_EMBEDDINGS:
        # The SDK always compiles its own tower. We never call it, so it is as small as it can be.
        patches = min(
            SMALLEST_BUCKET, 4 * shape.length
        )  # Four patches make one of the LM's tokens.
        tower = common | {"batch_size": 1, "seq_len": patches, "buckets": [patches]}
        # Both are as in AWS's examples. The tower's weights load only if fused, and the default
        # cast would round this class's RoPE frequencies to the model's type.
        needed = {"fused_qkv": True, "cast_type": "as-declared"}
        return [lm | needed, tower | needed]
    sampler = {"do_sample": True, "dynamic": True, "global_topk": GLOBAL_TOP_K}
    return [lm | {"on_device_sampling_config": sampler, "output_logits": True}]
