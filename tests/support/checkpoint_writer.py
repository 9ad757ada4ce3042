"""Writes a tiny checkpoint from a config as its publisher writes one, with only the sizes shrunk.

`traits` is such a config in our own words. With TRIPTYCH_PUBLISHED set to a folder of publishers'
files, the publisher's own config and processor files take its place.
"""

import copy
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from support import tiny

PUBLISHED = os.environ.get("TRIPTYCH_PUBLISHED")


@dataclass(frozen=True)
class Architecture:
    traits: dict
    text: dict  # The decoder's sizes, wherever the config has them.
    published: str = ""
    sizes: dict = field(default_factory=dict)  # The others, nested as in the config.
    ids: dict = field(default_factory=dict)  # Config keys, and the tokens whose ids they hold.
    markers: dict = field(default_factory=dict)  # What the template writes, by type of part.
    named_tokens: dict = field(default_factory=dict)
    tokens: tuple = ()  # Further special tokens.
    files: dict = field(default_factory=dict)  # The processor's, or the sizes to change in them.

    def write(self, folder):
        words = self.write_tokenizer(folder)
        config = merged(self._saved("config.json") or self.traits, self.sizes)
        text = config.get("text_config", config)
        text |= self.text | {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1}
        for part in (config, text):
            part["eos_token_id"] = 2
        if "vocab_size_per_layer_input" in text:
            text["vocab_size_per_layer_input"] = len(words)
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
        config.pop("quantization_config", None)
        config |= {key: words.convert_tokens_to_ids(token) for key, token in self.ids.items()}
        (folder / "config.json").write_text(json.dumps(config))
        _write_weights(folder)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").unlink(missing_ok=True)
        for name, options in self.files.items():
            (folder / name).write_text(json.dumps(merged(self._saved(name), options)))
        return folder

    def _saved(self, name):
        path = Path(PUBLISHED or "", self.published, name)
        return (
            json.loads(path.read_text()) if PUBLISHED and self.published and path.exists() else {}
        )

    def write_tokenizer(self, folder):
        part = "{{ p.text if p.type == 'text' else " + json.dumps(self.markers) + "[p.type] }}"
        parts = "{% for p in m.content %}" + part + "{% endfor %}"
        template = tiny.TEXT_TEMPLATE.replace("{{ m.content | trim }}", parts)
        special = dict.fromkeys([*self.ids.values(), *self.named_tokens.values(), *self.tokens])
        words = tiny.tokenizer(template if self.markers else tiny.TEXT_TEMPLATE, (), special)
        words.save_pretrained(folder)
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | self.named_tokens))
        return words


def merged(base, changes):
    result = copy.deepcopy(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if nested else copy.deepcopy(value)
    return result


@torch.no_grad()
def _write_weights(folder):
    torch.manual_seed(0)
    config = read_config(folder)
    assert config.get_text_config().hidden_size <= 256, "transformers has not read the sizes"
    if config.model_type in ("mistral3", "paddleocr_vl"):
        config.tie_word_embeddings = False  # As published, though transformers reads them as tied.
    stored = config.dtype or torch.float32
    model = model_class(config)._from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.fill_(2.0 if name.endswith("_max") else -2.0)
        elif name.endswith(("std_scale", "std_bias")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim > 1:
            inputs = tensor.shape[-1] if "experts" in name else math.prod(tensor.shape[1:])
            tensor.normal_(0, inputs**-0.5)
        elif tensor.is_floating_point():
            tensor += torch.randn_like(tensor) * 0.1
    model.to(stored).save_pretrained(folder)


def read_config(folder):
    saved = json.loads((folder / "config.json").read_text())
    if saved["model_type"] != "glm4v":
        return transformers.AutoConfig.from_pretrained(folder)
    # transformers no longer reads a decoder's keys from the top of this config.
    text = {
        key: value for key, value in saved.items() if key not in ("model_type", "vision_config")
    }
    return transformers.Glm4vConfig.from_dict(saved | {"text_config": text})


def model_class(config):
    for mapping in ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING")):
            return classes[type(config)]
    raise KeyError(config.model_type)
