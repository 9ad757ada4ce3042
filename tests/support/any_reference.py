"""transformers as the reference for any architecture, with its own processor.

A conversation is a list of (role, parts). A part is text, a picture, or a sound's int16 samples.
"""

import json
import sys
from importlib import import_module

import numpy as np
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from support.checkpoint_writer import model_class, read_config
from support.reference import Reference, resize_as_torchvision
from triptych.runners.models.registry import open_model


class AnyReference(Reference):
    def __init__(self, folder):
        config = read_config(folder)
        options = {"config": config, "dtype": torch.float32, "attn_implementation": "eager"}
        self.model = model_class(config).from_pretrained(folder, **options)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.sees = bool(getattr(config, "vision_config", None))
        self.hears = bool(getattr(config, "audio_config", None))
        if self.sees or self.hears:
            self.processor = self._processor(folder, transformers.PROCESSOR_MAPPING[type(config)])

    def _processor(self, folder, kind):
        """Without a video processor, which would need torchvision."""
        if kind.__name__ == "PixtralProcessor":  # It takes one helper from a module that needs it.
            module = "transformers.models.pixtral.{}_pixtral".format
            sys.modules.setdefault(
                module("image_processing"), import_module(module("image_processing_pil"))
            )
            kind = import_module(module("processing")).PixtralProcessor

        class Processor(kind):
            def check_argument_for_proper_class(self, *_):
                pass

        path = folder / "processor_config.json"
        options = json.loads(path.read_text()) if path.exists() else {}
        options.pop("processor_class", None)
        options |= dict.fromkeys(kind.get_attributes()) | {"tokenizer": self.tokenizer}
        if self.sees:
            options["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
            if open_model(str(folder)).tier == "native":
                resize_as_torchvision(options["image_processor"])
        if "feature_extractor" in options:
            options["feature_extractor"] = transformers.AutoFeatureExtractor.from_pretrained(folder)
        return Processor(**options)

    def inputs(self, turns, low=False):
        if not (self.sees or self.hears):
            return super().inputs(turns)
        messages = [{"role": role, "content": [*map(_part, parts)]} for role, parts in turns]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        parts = [part for _, parts in turns for part in parts]
        media = {
            "images": [part for part in parts if _part(part)["type"] == "image"],
            "audio": [
                part.astype(np.float32) / 32768 for part in parts if isinstance(part, np.ndarray)
            ],
        }
        media = {name: files for name, files in media.items() if files}
        inputs = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
        return inputs.to(torch.float32)


def _part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "audio" if isinstance(part, np.ndarray) else "image"}
