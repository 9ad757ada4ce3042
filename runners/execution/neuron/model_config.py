"""What the SDK is told of a model's config, where its own reading would differ from ours."""

import logging

from triptych.runners.execution.family import DecoderFamily

log = logging.getLogger(__name__)

CONTEXT_LENGTH = 4096  # The default. Every slot has KV of this length.


def context_length(family: DecoderFamily, wanted: int | None) -> int:
    """Returns the context to compile for, which ends where a sliding window would begin to slide.

    The SDK's Qwen classes ignore a window, and the others read past the end of any prompt's bucket
    that is shorter than the window. Up to its length, though, a window hides nothing.
    """
    length = wanted or min(CONTEXT_LENGTH, family.decoder.max_positions)
    if (window := family.decoder.window) and window.tokens < length:
        message = "On Neuron the context is cut to the model's sliding window: %d tokens, not %d."
        log.warning(message, window.tokens, length)
        return window.tokens
    return length


def decoder_keys(family: DecoderFamily) -> dict[str, object]:
    """Returns keys of the decoder's config, as transformers 4 spells them.

    The SDK reads configs with transformers 4. In one that transformers 5 saved, that would overlook
    `rope_parameters`, and take the default theta without a word.
    """
    rope = dict(family.decoder.rope)
    names = map(family.rename, family.checkpoint.tensor_shapes())
    return {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope if rope["rope_type"] != "default" or "mrope_section" in rope else None,
        "head_dim": family.decoder.head_dim,
        "sliding_window": None,  # See context_length.
        "tie_word_embeddings": "lm_head.weight" not in names,
    }
