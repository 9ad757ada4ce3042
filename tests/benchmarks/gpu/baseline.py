"""The same work in transformers, in this process, with SDPA and no compilation."""

import torch
import transformers
from PIL import Image

from benchmarks.gpu import checkpoints
from benchmarks.gpu.limits import best_seconds

STEPS = 16  # In one timing.


def _build(make, config, scale, device):
    with device:
        return make(config, dtype=getattr(torch, scale.precision)).eval()


def language_model(scale, device):
    make = transformers.AutoModelForCausalLM.from_config
    return _build(make, checkpoints.text_config(scale), scale, device)


@torch.inference_mode()
def decode_rate(model, scale, streams, context):
    """The cache starts with random KV, since a prefill of all the streams at once would not fit."""
    cache, steps = transformers.DynamicCache(config=model.config), min(STEPS, scale.answer_tokens)
    shape = streams, model.config.num_key_value_heads, context, scale.head_dim
    for layer in range(model.config.num_hidden_layers):
        cache.update(*torch.randn(2, *shape, device=model.device, dtype=model.dtype), layer)

    def decode():
        tokens = torch.ones(streams, 1, dtype=torch.int64, device=model.device)
        for _ in range(steps):
            tokens = model(tokens, past_key_values=cache).logits.argmax(-1)
        tokens.tolist()

    return streams * steps / best_seconds(decode, scale.repeats)


@torch.inference_mode()
def prefill_rate(model, scale, tokens):
    ids = torch.randint(50, 300, (1, tokens), device=model.device)
    seconds = best_seconds(
        lambda: model(ids, logits_to_keep=1).logits.argmax().item(), scale.repeats
    )
    return tokens / seconds


@torch.inference_mode()
def encode_rate(folder, scale, device):
    """Large pictures a second through the tower alone, from pixels that are on the device."""
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as modeling

    make = modeling.Qwen2_5_VisionTransformerPretrainedModel._from_config
    tower = _build(make, checkpoints.vision_config(scale).vision_config, scale, device)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = processor(Image.new("RGB", scale.large_picture), return_tensors="pt")
    pixels, grid = inputs.pixel_values.to(device, tower.dtype), inputs.image_grid_thw.to(device)
    return 1 / best_seconds(lambda: tower(pixels, grid)[0][0, 0].item(), scale.repeats)
