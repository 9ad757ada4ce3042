"""transformers in float32, as the reference. A conversation is a list of (role, parts)."""

import sys
from unittest import mock

import numpy as np
import torch
import transformers
from PIL.Image import Resampling

from support.mllama import as_meta_trained

LLAVA = {
    "patch_size": 6,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}


class Reference:
    def __init__(self, model, pillow=False):
        """With `pillow`, pictures are resized as in the transformers tier."""
        self.sees = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
        kind = "AutoModelForImageTextToText" if self.sees else "AutoModelForCausalLM"
        self.model = getattr(transformers, kind).from_pretrained(model, dtype=torch.float32)
        as_meta_trained(self.model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        if self.sees:
            self.processor = _processor(model, self.model.config, self.tokenizer)
            if not pillow:
                resize_as_torchvision(self.processor.image_processor)

    def inputs(self, turns, low=False, **processing):
        if not self.sees:
            messages = [{"role": role, "content": "\n".join(parts)} for role, parts in turns]
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        messages = [{"role": role, "content": [*map(_part, parts)]} for role, parts in turns]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
        processing |= {"do_image_splitting": False} if low else {}
        return self.processor(
            text=text,
            images=images or None,
            add_special_tokens=False,
            return_tensors="pt",
            **processing,
        )

    def greedy(self, turns, tokens, low=False, processing=None, **options):
        """The prompt's length, the new tokens, and the log probabilities at each of them."""
        return self.greedy_from(self.inputs(turns, low, **processing or {}), tokens, **options)

    def greedy_from(self, inputs, tokens, **options):
        out = self.model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        length = inputs["input_ids"].shape[1]
        return length, out.sequences[0, length:].tolist(), torch.cat(out.logits).log_softmax(-1)


def resize_as_torchvision(pictures):
    """Gives a processor of transformers' Pillow back end the pixels of its default one, which needs
    torchvision. That resizes bytes with this one call of torch's."""
    from transformers import image_processing_backends  # Neuron's older transformers lacks it.

    modes = {Resampling.BILINEAR: "bilinear", Resampling.BICUBIC: "bicubic"}

    def resize(image, size, resample, real=image_processing_backends.np_resize, **options):
        if resample not in modes:
            return real(image, size, resample, **options)
        batch = torch.from_numpy(np.array(image))[None]
        resized = torch.nn.functional.interpolate(batch, size, mode=modes[resample], antialias=True)
        return resized[0].numpy()

    own = sys.modules[type(pictures).__module__]  # Some processors call Pillow's helper directly.
    place = (own, "resize") if hasattr(own, "resize") else (image_processing_backends, "np_resize")
    pictures.preprocess = mock.patch.object(*place, resize)(pictures.preprocess)


def _processor(model, config, tokenizer):
    """Without a video processor, which would need torchvision."""
    if config.model_type in ("idefics3", "smolvlm"):
        return transformers.Idefics3Processor.from_pretrained(model, backend="pil")
    name, pictures, options = {
        "llava": ("Llava", "CLIP", LLAVA),
        "llava_next": ("LlavaNext", "LlavaNext", LLAVA),
        "mllama": ("Mllama", "Mllama", {}),
        "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL", {}),
    }.get(config.model_type, ("Qwen3VL", "Qwen2VL", {}))

    class Processor(getattr(transformers, f"{name}Processor")):
        def check_argument_for_proper_class(self, *_):
            pass

    pictures = getattr(transformers, f"{pictures}ImageProcessorPil").from_pretrained(model)
    return Processor(pictures, tokenizer, chat_template=tokenizer.chat_template, **options)


def _part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def assert_matches(response, expected, tolerance=2e-3):
    length, tokens, logprobs = expected
    [choice] = response.choices
    assert (response.usage.prompt_tokens, list(choice.token_ids)) == (length, tokens)
    for token, row in zip(choice.logprobs, logprobs, strict=True):
        for entry in (token.chosen, *token.top):
            assert abs(entry.logprob - row[entry.token_id]) < tolerance
