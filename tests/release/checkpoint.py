"""A tiny Idefics3, an adapter and a picture that are the same on every machine.

An mm_hash covers the bytes of config.json and of the weights, so no library writes those.
Any change to them, or to the picture, parts them from the entries in data/store.
"""

import hashlib
import io
import json
import math
import struct

from PIL import Image

HIDDEN, INNER, TILE, PATCH = 32, 48, 32, 8
SPECIAL = [
    "<end>",
    "<start>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<row_1_col_1>",
    "<row_1_col_2>",
    "<row_2_col_1>",
    "<row_2_col_2>",
]
VOCABULARY = 256 + len(SPECIAL)
BLOCK = {
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
CONFIG = {
    "model_type": "idefics3",
    "architectures": ["Idefics3ForConditionalGeneration"],
    "image_token_id": 256 + SPECIAL.index("<image>"),
    "pad_token_id": 256,
    "scale_factor": 2,
    "tie_word_embeddings": False,
    "text_config": BLOCK
    | {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2048,
        "eos_token_id": 256,
    },
    "vision_config": BLOCK | {"image_size": TILE, "patch_size": PATCH},
}
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}:{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:{% endif %}"
)


def _shapes():
    text, tower = "model.text_model", "model.vision_model"
    decoder, encoder = f"{text}.layers.0", f"{tower}.encoder.layers.0"
    plain = {
        "lm_head": (VOCABULARY, HIDDEN),
        "model.connector.modality_projection.proj": (HIDDEN, 4 * HIDDEN),
        f"{text}.embed_tokens": (VOCABULARY, HIDDEN),
        f"{text}.norm": (HIDDEN,),
        f"{decoder}.input_layernorm": (HIDDEN,),
        f"{decoder}.post_attention_layernorm": (HIDDEN,),
        **{f"{decoder}.self_attn.{x}_proj": (HIDDEN, HIDDEN) for x in "qkvo"},
        **{f"{decoder}.mlp.{x}_proj": (INNER, HIDDEN) for x in ("gate", "up")},
        f"{decoder}.mlp.down_proj": (HIDDEN, INNER),
        f"{tower}.embeddings.position_embedding": ((TILE // PATCH) ** 2, HIDDEN),
    }
    biased = {
        f"{tower}.embeddings.patch_embedding": (HIDDEN, 3, PATCH, PATCH),
        f"{tower}.post_layernorm": (HIDDEN,),
        **{f"{encoder}.layer_norm{x}": (HIDDEN,) for x in (1, 2)},
        **{f"{encoder}.self_attn.{x}_proj": (HIDDEN, HIDDEN) for x in ("q", "k", "v", "out")},
        f"{encoder}.mlp.fc1": (INNER, HIDDEN),
        f"{encoder}.mlp.fc2": (HIDDEN, INNER),
    }
    weights = {f"{name}.weight": shape for name, shape in (plain | biased).items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def _noise(name, count):
    return hashlib.shake_128(name.encode()).digest(count)


def _safetensors(shapes):
    """Each value is a whole number of 256ths, which float32 holds exactly."""
    header, data = {}, b""
    for name, shape in sorted(shapes.items()):
        centre = 1 if "norm" in name and name.endswith("weight") else 0
        values = [centre + (byte - 128) / 256 for byte in _noise(name, math.prod(shape))]
        start, data = len(data), data + struct.pack(f"<{len(values)}f", *values)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


def _tokenizer():
    """A token for each byte, with the byte as its id."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id_, "content": token, "special": True} | exact
            for id_, token in enumerate(SPECIAL, 256)
        ],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _write(folder, files):
    for name, content in files.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    return folder


def write_model(folder):
    files = {
        "config.json": CONFIG,
        "model.safetensors": _safetensors(_shapes()),
        "preprocessor_config.json": {
            "size": {"longest_edge": 2 * TILE},
            "max_image_size": {"longest_edge": TILE},
        },
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<end>",
            "chat_template": TEMPLATE,
        },
    }
    return _write(folder, files)


def write_adapter(folder):
    module = "base_model.model.model.text_model.layers.0.self_attn.v_proj"
    shapes = {f"{module}.lora_A.weight": (2, HIDDEN), f"{module}.lora_B.weight": (HIDDEN, 2)}
    files = {
        "adapter_config.json": {"peft_type": "LORA", "r": 2, "lora_alpha": 2},
        "adapter_model.safetensors": _safetensors(shapes),
    }
    return _write(folder, files)


def picture():
    """A PNG that is resized, and then cut into two tiles and the whole."""
    file = io.BytesIO()
    Image.frombytes("RGB", (50, 20), _noise("picture", 50 * 20 * 3)).save(file, "PNG")
    return file.getvalue()
